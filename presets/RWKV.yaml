# RWKV models do best with a narrow top-p and a penalty.
temperature: 1.0
top_p: 0.4
repetition_penalty: 1.12
repetition_penalty_range: 256
