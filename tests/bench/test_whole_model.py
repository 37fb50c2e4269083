"""The whole-model benchmark's arithmetic, against a queue whose costs are known."""

import itertools
import random
from types import SimpleNamespace

import pytest
from rich.console import Console

from ci.engines import answers, throughput, traffic
from ci.engines.throughput import Measured
from ci.engines.traffic import CASES, DECODE, FIRST_TOKEN, RATE, Batch, Progress, Scale

STEP, TOKEN = 0.01, 0.001  # Seconds for a step, and for each token of a prompt that is not cached.
SCALE = Scale(divisor=256, requests=4)


class Queue:
    """A step prefills one waiting request, and gives a token to each that has begun. Its clock is the benchmark's."""

    backend, vocabulary = "queue", 1000

    def __init__(self):
        self.now, self.numbers, self.waiting, self.running = 0.0, itertools.count(), [], {}
        self.prompts, self.remembers = [], True

    def submit(self, prompt, new_tokens, every=1):
        self.waiting.append((number := next(self.numbers), prompt, new_tokens))
        return number

    def poll(self):
        self.now += STEP
        if self.waiting:
            number, prompt, new_tokens = self.waiting.pop(0)
            cached = 128 * (self.remembers and any(old[:128] == prompt[:128] for old in self.prompts))
            self.now += TOKEN * (len(prompt) - cached)
            self.running[number] = SimpleNamespace(left=new_tokens, cached=cached)
            self.prompts += [prompt] * (len(prompt) > 128)
        for request in self.running.values():
            request.left -= 1
        reports = [Progress(number, 1, r.cached, not r.left) for number, r in self.running.items()]
        self.running = {number: request for number, request in self.running.items() if request.left}
        return reports

    def drop_all(self):
        self.waiting, self.running = [], {}


@pytest.fixture
def queue(monkeypatch):
    queue = Queue()
    monkeypatch.setattr(traffic, "time", SimpleNamespace(perf_counter=lambda: queue.now))
    return queue


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if isinstance(case, Batch)])
def test_a_batch_pays_for_its_own_tokens_in_every_round(name, queue):
    case = CASES[name].scaled(SCALE)
    expected = {FIRST_TOKEN: case.requests * (STEP + TOKEN * case.own)} | ({DECODE: 1e3 * STEP} if case.decodes else {})
    case.warm_up(queue, SCALE)
    for seed in "ab":
        assert case.time(queue, SCALE, seed) == pytest.approx(expected)
    if case.prefix:
        assert len({tuple(prompt[:128]) for prompt in queue.prompts}) == (1 if case.shared else case.requests)


def test_a_stream_keeps_every_client_busy(queue):
    figures = traffic.Stream(4, 5, 5).time(queue, SCALE, "a")
    assert figures[FIRST_TOKEN] == pytest.approx(STEP + 5 * TOKEN)
    assert 0.9 * 4 / STEP < figures[RATE] < 4 / STEP


def test_a_case_that_did_not_run_as_it_says_is_not_timed(queue):
    queue.remembers = False
    with pytest.raises(RuntimeError, match="found 0 tokens in the cache, but its prefix has 128"):
        CASES["cached+512"].scaled(SCALE).time(queue, SCALE, "a")
    with pytest.raises(RuntimeError, match="ended before decode was timed"):
        Batch(23, 1).time(Queue(), Scale(window=1), "a")


def noisy(noise, shift=0.0):
    gauss = random.Random(str(noise)).gauss
    return [{token: -token / 10 + shift + gauss(0, noise) for token in range(20)} for _ in range(16)]


def test_a_gap_is_the_noise_whatever_the_shift():
    assert answers.gaps({"5": noisy(0)}, {"5": noisy(0.1, -60)})["5"] == pytest.approx(0.1, rel=0.15)
    assert answers.gaps({"5": [{1: 0, 2: 0}]}, {"5": [{3: 0, 4: 0}]})["5"] == answers.UNRELATED


@pytest.mark.parametrize("noise", [0.2, float("nan")])
def test_one_prompt_that_disagrees_stops_the_run(noise):
    engine, setup = throughput.Engine("ours", None, None), throughput.Setup("", None, SCALE, CASES, {})
    comparison = throughput.Comparison(engine, setup, ["stock"], None, Console(quiet=True))
    comparison.results = {name: Measured(name) for name in ("stock", "ours")}

    def compare(name, *replies):
        replies = iter({"5": noisy(short), "32768": noisy(long)} for short, long in replies)
        comparison.compare_answers(SimpleNamespace(name=name, call=lambda *_: next(replies)))

    compare("stock", (0, 0), (0.3, 0.3))
    compare("ours", (0.05, 0.05))
    with pytest.raises(throughput.Failure, match=r"disagrees on prompts of 32768 \("):
        compare("ours", (0.05, noise))


def test_the_table_has_medians_and_a_speed_above_one_is_a_gain():
    def measured(backend, *rounds):
        return Measured(backend, rounds={"stream": [{FIRST_TOKEN: wait, RATE: rate} for wait, rate in rounds]})

    stock = [measured("a", (4, 100)), measured("b", (3, 50))]
    table = throughput.table(measured("ours", (9, 10), (2, 120), (1, 130)), stock)
    assert [list(column.cells) for column in table.columns][2::3] == [["2", "120"], ["1.50x", "1.20x"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rounds 2", "it must be at least 3"),
        ("--stock mla_core", "names the backends to compare MLA_CORE with"),
        ("--cases 2x2k", "invalid choice"),
        ("--options [1]", "it must be a JSON object"),
        ("--sparse --model folder", "not allowed with argument --sparse"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        throughput.parse("", "MLA_CORE", arguments.split())
    assert message in capsys.readouterr().err
