"""`python -m nbfinetune` is the `nbfinetune` command."""

from nbfinetune.cli import main

if __name__ == "__main__":
    main()
