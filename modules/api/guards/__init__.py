"""The middleware before every route: hosts, origins, logins and sizes."""
