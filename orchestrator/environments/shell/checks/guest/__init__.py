"""The programs that watch a check inside its sandbox. They are sent there as source.

    runner          starts the check, and signs a report of it for the host
      sh, make, uv  and whatever else the check runs
        monitor     the process that was started as pytest; it keeps the results
          pytest    its fork, with `plugin`, in which the code under test runs

Each trusts the one below it no further than it must. All but `runner` and `named_tests` run on the
task's Python, so they keep to the syntax and standard library of 3.6.
"""
