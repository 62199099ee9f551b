# Stories and ideas, without loops.
temperature: 1.1
min_p: 0.06
dry_multiplier: 0.8
