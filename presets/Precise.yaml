# Facts and code.
temperature: 0.25
min_p: 0.15
