"""The op set that back ends compute with."""
