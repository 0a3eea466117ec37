"""The `autochunk` command."""

import argparse
import sys


def main() -> None:
    parser = argparse.ArgumentParser(prog="autochunk")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check this installation, and say how to mend it")
    parser.parse_args()

    from autochunk._doctor import examine  # Help should not wait for PyTorch.

    sys.exit(0 if examine() else 1)


if __name__ == "__main__":
    main()
