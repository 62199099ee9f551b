# Always the likeliest token, so the same prompt gives the same reply.
do_sample: false
