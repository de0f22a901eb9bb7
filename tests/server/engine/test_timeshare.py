import threading
from types import SimpleNamespace

from server.engine.scheduling import timeshare
from server.engine.scheduling.timeshare import Timeshare


def test_busy_models_get_equal_time_whatever_the_length_of_their_steps(monkeypatch):
    clock, share, steps = SimpleNamespace(now=0), Timeshare(), []
    monkeypatch.setattr(timeshare, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work(model, seconds, until):
        while clock.now < until:
            share.take_turn(model, seconds=1000)
            steps.append(model)
            clock.now += seconds
        share.rest(model)

    work("encoder", 50, until=10_000)  # Time alone is no debt.
    share.take_turn("encoder", seconds=1000)
    steps.clear()
    decoder = threading.Thread(target=work, args=("decoder", 1, 11_000))
    decoder.start()
    while not share.is_contended:
        decoder.join(0.001)
    work("encoder", 50, until=11_000)
    decoder.join()
    assert abs(steps.count("decoder") - 50 * steps.count("encoder")) <= 100
    assert steps.count("encoder") >= 9


def test_a_step_that_never_ends_delays_the_others_once():
    share = Timeshare()
    share.take_turn("stuck", seconds=0.01)
    share.take_turn("other")
    assert not share.is_contended
