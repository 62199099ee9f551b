# Everyday chat: varied, without the unlikely tokens that derail small models.
temperature: 0.7
min_p: 0.08
repetition_penalty: 1.05
repetition_penalty_range: 256
