"""The explorer's logic, on real widgets and a real event loop. `test_jupyterlab` has the page."""

import asyncio
import functools
import threading

import pytest
from bs4 import BeautifulSoup

import gpunb
from examples import NAME

pytestmark = pytest.mark.usefixtures("registry")


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def settled(panel):
    for _ in range(3):
        await asyncio.sleep(0)
        await asyncio.gather(*panel._tasks)
    return panel


async def press(panel, button):
    button.click()
    await settled(panel)


def text(widget):
    return BeautifulSoup(widget.value, "html.parser").get_text()


@pytest.fixture
def hook():
    """Its functions run inside every call of the workload."""
    return []


@pytest.fixture
def race(clock, hook):
    @gpunb.workload(choices={"n": [1, 8]}, presets={"large": {"n": 4}}, memory=lambda n, k: k)
    def race(n=1, k=1):
        return n

    def slow_start(n, _):
        call = clock.taking(1.0, then=0.01 * n, value=n)
        return lambda: ([each() for each in hook], call())[1]

    race.variant(NAME)(slow_start)
    race.variant("steady")(lambda n, _: clock.taking(then=0.03, value=n))
    return race


@in_a_loop
async def test_a_double_click_from_another_thread_is_one_run_on_the_main_one(race, hook):
    panel, threads = await settled(gpunb.explorer(race)), set()
    hook.append(lambda: threads.add(threading.current_thread()))
    (clicks := threading.Thread(target=lambda: [panel._run.click() for _ in range(2)])).start()
    clicks.join()
    await settled(panel)
    assert [result.winner for result in panel.history] == [NAME]
    assert threads == {threading.main_thread()}
    assert not panel._run.disabled


@in_a_loop
async def test_a_switch_flips_the_ranking_without_a_new_call(race, hook):
    panel = await settled(gpunb.explorer(race))
    await press(panel, panel._run)
    hook.append(pytest.fail)
    assert f"{NAME} wins" in text(panel._views.ranking)
    panel._views.skip_first.value = False
    await settled(panel)
    assert "picks steady, which is really 3.0× slower" in text(panel._views.ranking)
    assert "109 ms" in text(panel._views.ranking)  # (1 s + 9 × 10 ms) / 10


@in_a_loop
async def test_every_view_draws_and_keeps_a_name_as_text(race):
    panel = await settled(gpunb.explorer(race))
    await press(panel, panel._run)
    await press(panel, panel._sweep)
    for index, (title, page) in enumerate(panel._views._pages.items()):
        panel._views.widget.selected_index = index
        await settled(panel)
        assert "<script" not in page.value
        assert (NAME in text(page)) == (title != "Reported"), title
    assert panel._problem.value == ""
    assert len(panel.history[1].crossovers()) == 1


@in_a_loop
async def test_the_code_repeats_the_run(race):
    panel = await settled(gpunb.explorer(race))
    panel._form._preset.index = 1
    await settled(panel)
    await press(panel, panel._run)
    _, cell = panel._history.runs[0].request.code().split("\n\n")
    again = eval(cell)
    assert again.winner == panel.history[0].winner == "steady"
    assert again.timings[NAME].steady == pytest.approx(0.04)


@pytest.mark.parametrize("button", ["_run", "_sweep"])
@in_a_loop
async def test_cancel_lets_no_further_call_start(race, hook, button):
    panel, calls = await settled(gpunb.explorer(race)), []
    hook.append(lambda: (calls.append(1), len(calls) == 5 and panel._cancel.click()))
    await press(panel, getattr(panel, button))
    assert (len(calls), panel._status.value) == (5, "Cancelled.")
    assert [r.timings[NAME].calls for r in panel.history] == ([5] if button == "_run" else [])


@in_a_loop
async def test_errors_appear_in_the_panel_and_earlier_results_stay(race, hook):
    panel = await settled(gpunb.explorer(race))
    await press(panel, panel._run)
    panel._form._controls["k"].value = 10**18
    await press(panel, panel._run)
    assert "ran out of memory" in text(panel._problem)
    assert len(panel.history) == 1
    panel._form._controls["k"].value = 1
    hook.append(lambda: 1 / 0)
    panel._views.widget.selected_index = 7  # the result brings the first tab back
    await press(panel, panel._run)
    assert f"{NAME} failed. ZeroDivisionError" in text(panel._problem)
    assert [list(result.timings) for result in panel.history] == [[NAME, "steady"], ["steady"]]


@in_a_loop
async def test_the_history_compares_and_saves_without_overwriting(race, tmp_path):
    panel = await settled(gpunb.explorer(race))
    history = panel._history
    for n in (1, 8):
        panel._form._controls["n"].value = n
        await press(panel, panel._run)
    assert panel.to_frame()[["run", "n"]].values.tolist() == [[1, 1], [1, 1], [2, 8], [2, 8]]
    history.chosen.value, history.folder.value = [0, 1], str(tmp_path)
    await press(panel, history.buttons["Compare"])
    assert "run 1 against run 2" in text(panel._views._pages["Comparison"])
    (tmp_path / "race-1.json").write_text("mine")
    await press(panel, history.buttons["Save"])
    assert (tmp_path / "race-1.json").read_text() == "mine"
    assert [gpunb.load(tmp_path / f"race-{i}.json") for i in (2, 3)] == panel.history
    assert len((tmp_path / "table-1.csv").read_text().splitlines()) == 5


@in_a_loop
async def test_an_upload_without_a_unit_is_read_once_one_is_chosen(race):
    panel = await settled(gpunb.explorer(race))
    file = {"name": "log.txt", "type": "", "size": 9, "last_modified": 0}
    panel._history.upload.set_state({"value": [file | {"content": memoryview(b"90\n2\n2\n2\n")}]})
    await settled(panel)
    assert text(panel._problem).startswith("log.txt: no unit is given")
    panel._history.unit.value = "ms"
    await settled(panel)
    assert (panel.history[0].steady, panel._problem.value) == (0.002, "")
    assert "first-call" in text(panel._views._pages["Comparison"])


@in_a_loop
async def test_a_backend_that_cannot_be_used_shows_its_reason_and_cure(race, usable):
    if any(device.backend == "cupy" for device in usable):
        pytest.skip("CuPy is usable here")
    race.variant("on CuPy", "cupy")(pytest.fail)
    panel = await settled(gpunb.explorer(race))
    assert panel._form._variants["on CuPy"].disabled
    assert "Cure:" in text(panel._form._listed.children[-1])
    await press(panel, panel._run)
    assert list(panel.history[0].timings) == [NAME, "steady"]


@pytest.mark.parametrize("name", gpunb.workloads.names())
def test_without_a_kernel_it_describes_the_workload(name):
    shown = gpunb.explorer(name)._repr_mimebundle_()
    assert all(variant in shown["text/html"] for variant in gpunb.workloads.get(name).variants)
