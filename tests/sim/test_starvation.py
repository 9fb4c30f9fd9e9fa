from tracekit.sim.starvation import Starvation

MS = 10**6


def test_it_speaks_once_when_steps_run_late_and_not_for_one_hiccup(capsys):
    starvation = Starvation()
    for number in range(1000):
        starvation.add(10 * MS, 100 * MS if number == 3 else 0)
    assert not capsys.readouterr().err
    for _ in range(2000):
        starvation.add(8 * MS, 2 * MS)
    assert capsys.readouterr().err.count("starved of CPU") == 1
