# Only what every remote server honours.
temperature: 0.7
top_p: 0.9
