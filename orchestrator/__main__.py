import atexit
import gc
import os
import signal


def main() -> None:
    # Until a command takes signals over there is nothing to tidy, and a `KeyboardInterrupt` in
    # the imports below would print a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))

    from orchestrator.runtime.hardware import GPU_ORDER, gc_paused

    with gc_paused():
        from orchestrator.cli.app import app
        from orchestrator.cli.output import reporting_failed_writes
        from orchestrator.runtime.output import filter_python_output, open_closed_streams
        from orchestrator.runtime.shutdown import bounded_exit

    # Python's last search for garbage takes a tenth of a short command, and frees nothing that
    # ending the process wouldn't.
    atexit.register(gc.freeze)
    os.environ.update(GPU_ORDER)  # before any import can start CUDA
    open_closed_streams()
    filter_python_output()
    with bounded_exit(), reporting_failed_writes():
        app(prog_name="rlrun")


if __name__ == "__main__":
    main()
