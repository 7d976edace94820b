"""A fork or a Ctrl-C in the middle of a call."""

from support.helpers import run_python


def test_a_child_forked_in_the_middle_of_a_stateful_call_can_call():
    code = """
        import os, signal, threading, torch, tensorglass as tg
        model = torch.nn.BatchNorm1d(3).train()
        x = torch.randn(4, 3)
        engine = tg.compile(model, (x,))
        holder = threading.Thread(target=engine._core.specializations.turn.held.acquire)
        holder.start(), holder.join()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            engine(x)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0\n"


def test_ctrl_c_ends_a_long_call_early_and_the_engine_lives():
    code = """
        import signal, torch, tensorglass as tg
        from tensorglass.runtime import layout
        from tensorglass.runtime.native import executable
        layout.WORK_BETWEEN_PAUSES = 1
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        def model(x):
            for _ in range(9):
                x = (x @ x).tanh()
            return x
        x = torch.eye(50)
        engine, run, ends = tg.compile(model, (x,)), executable.NativeExecutable.run, []
        def interrupted(self, frame, first, end):
            ends.append(end)
            if len(ends) == 3:
                signal.raise_signal(signal.SIGINT)
            return run(self, frame, first, end)
        executable.NativeExecutable.run = interrupted
        try:
            engine(x)
        except KeyboardInterrupt:
            print(len(ends), torch.allclose(engine(x), model(x)))
    """
    assert run_python(code) == "3 True\n"
