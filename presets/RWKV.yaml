# RWKV models do best with a narrow top-p and penalties that fade.
temperature: 1.0
top_p: 0.4
presence_penalty: 0.4
frequency_penalty: 0.4
penalty_decay: 0.996
temperature_last: true
