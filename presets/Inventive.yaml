# Stories and ideas.
temperature: 1.1
min_p: 0.06
repetition_penalty: 1.1
repetition_penalty_range: 512
