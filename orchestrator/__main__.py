import atexit
import gc

from orchestrator.cli.app import app


def main() -> None:
    # Python's last search for garbage takes a tenth of a short command, and frees nothing that
    # ending the process wouldn't.
    atexit.register(gc.freeze)
    app(prog_name="rlrun")


if __name__ == "__main__":
    main()
