"""Run Tokenloom in an environment that is ready. `python start.py` makes one first."""

from modules.app.cli import main

if __name__ == "__main__":
    main()
