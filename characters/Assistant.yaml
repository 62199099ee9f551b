name: Assistant
greeting: ""
context: You are a helpful assistant. Answer clearly and accurately, and say so when you are not sure.
