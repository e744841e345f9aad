"""`python -m ports.train`, the same as `ports train`."""

from ports.cli import train_main

if __name__ == "__main__":
    train_main()
