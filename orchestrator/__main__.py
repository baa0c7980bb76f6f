import atexit
import gc

from orchestrator.cli.app import app
from orchestrator.processes.ending import whole_program


def main() -> None:
    # Python's last search for garbage takes a tenth of a short command, and frees nothing that
    # ending the process wouldn't.
    atexit.register(gc.freeze)
    with whole_program():
        app(prog_name="rlrun")


if __name__ == "__main__":
    main()
