"""With this folder on PYTHONPATH, a process has no network, and notes each attempt to use it in its standard error."""

import sys

OUTWARD = {"socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"}


def refuse(event, arguments):
    if event in OUTWARD:
        print(f"Attempted {event} {arguments}", file=sys.stderr, flush=True)
        raise OSError("there is no network")


sys.addaudithook(refuse)
print("The network is watched.", file=sys.stderr, flush=True)
