"""Finished runs, trained for a few steps, and one JupyterLab that has the workbench open."""

import json
import os
import re
import secrets
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
ODD = "<script>alert(1)</script> $x$ <|end|>"


@pytest.fixture(scope="session")
def odd():
    """Text that a page could take for markup, mathematics or a special token."""
    return ODD


@pytest.fixture(scope="session")
def output_dir(tmp_path_factory):
    """An output_dir laid out as the lessons leave it. Tests copy it before changing it."""
    from rlhf_nb.maths import KLController
    from rlhf_nb.methods.oaif import oaif
    from rlhf_nb.methods.ppo import PPOConfig, ppo
    from rlhf_nb.methods.vas import VASConfig, vas
    from rlhf_nb.models.actor_critic import ActorCritic
    from rlhf_nb.models.language import LanguageModel
    from rlhf_nb.models.loading import Loading
    from rlhf_nb.models.value import ValueModel
    from rlhf_nb.recipes.building import optimiser_for, sampling_for, trainable
    from rlhf_nb.recipes.reward_training import new_reward_model
    from rlhf_nb.recipes.starting_policy import base_model, reference_for
    from rlhf_nb.records import write_jsonl
    from rlhf_nb.rewards import Reward
    from rlhf_nb.tasks import task_for
    from rlhf_nb.tasks.cases import desk_splits
    from tests.batch.conftest import begin as begin_run

    folder, rows = tmp_path_factory.mktemp("runs"), desk_splits().train[:16]
    reward = Reward(lambda prompts, replies: [len(reply) / 20 for reply in replies])

    def begin(lesson, **settings):
        run = begin_run(lesson, output_dir=folder, **settings)
        return run, run.settings

    run, s = begin("evaluator", quantise="none")
    model = LanguageModel.load(s.model, Loading(template="evaluator")).with_lora(2, 2)
    run.save(model, "adapter", role="evaluator")
    run.finish({})

    run, s = begin("relabel")
    model = new_reward_model(s)
    model.transformer.score.weight.data.copy_(model.model.get_input_embeddings().weight[9] * 10)
    run.save(model, "reward_model")
    scores = [(2.0, 0.0, False), (0.5, 0.25, True), (1.0, 1.0, False), (3.0, -1.0, True)]
    pairs = [
        {"prompt": f"Pair {i} {ODD}", "chosen": f"Sorry about {i}.", "rejected": f"No, {i}."}
        | {"score_chosen": high, "score_rejected": low, "flipped": flipped}
        for i, (high, low, flipped) in enumerate(scores)
    ]
    write_jsonl(run.folder / "relabelled.jsonl", pairs)
    run.finish({})

    run, s = begin("ppo", warm_start_steps=1, max_new_tokens=8, learning_rate=0.02)
    start = reference_for(run, task_for(s))
    for name, steps in (("hacked", 1), ("ppo", 3)):
        agent = ActorCritic(trainable(start, s), start)
        stage = run.stage(name, optimiser_for(agent, s), steps)
        config = PPOConfig(sampling_for(s, start), KLController(0.05), epochs=1)
        stage.track(ppo(agent, reward, stage.batches(rows, 4), stage.optimiser, config))
    run.save(agent, "policy")
    run.finish({})

    run, s = begin("vas", max_new_tokens=8, learning_rate=0.05)  # no warm start, unlike PPO
    start = base_model(s, "desk")
    samples = start.sample(rows, sampling_for(s, start), seed=0)
    for name, sign in (("value_model", 1), ("relevance_model", -1)):
        critic = ValueModel.from_language_model(start, rank=2)
        stage = run.stage(name, optimiser_for(critic, s), 2)
        scored = list(zip(samples, (sign * reward.of(samples)).tolist(), strict=True))
        stage.track(vas(critic, stage.batches(scored, 8), stage.optimiser, VASConfig()))
        run.save(critic, name)
    run.samples_by(sampling_for(s, start))
    run.holds["guide"] = {"strengths": [2.0, 1.0], "k": s.candidates, "start": start.source}
    run.finish({})

    run, s = begin("oaif", max_new_tokens=8, learning_rate=0.02, temperature=1.0)
    start = base_model(s, "plain")
    policy = trainable(start, s)
    stage = run.stage("oaif", optimiser_for(policy, s), 2)
    batches = stage.batches(rows, 3)
    stage.track(oaif(policy, start, reward, batches, stage.optimiser, sampling_for(s, start)))
    run.samples_by(sampling_for(s, start))
    run.save(policy, "adapter")
    run.finish({})
    return folder


class Lab:
    """The notebook's page."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    def cell(self, words):
        """The code cell whose source has these words, scrolled into view."""
        editor = self.page.locator(".cm-content", has_text=words)
        cell = self.page.locator(".jp-CodeCell", has=editor)
        cell.scroll_into_view_if_needed()
        return cell

    def widget(self, words):
        return self.cell(words).locator(".nb.widget-vbox")

    def run(self, words):
        """Run a cell, and wait until it has finished."""
        from playwright.sync_api import expect

        prompt = self.cell(words).locator(".jp-InputPrompt")
        before = prompt.inner_text()
        prompt.click()
        self.page.keyboard.press("Control+Enter")
        expect(prompt).not_to_have_text(before)
        expect(prompt).not_to_contain_text("*")

    @staticmethod
    def field(widget, name):
        """The control under this name."""
        named = widget.locator(".field", has=widget.page.get_by_text(name, exact=True))
        return named.locator("textarea, input, select, .noUi-target")

    def drag(self, slider, share):
        """Drag a slider's first handle to this share of its track."""
        slider.locator(".noUi-handle").first.hover()
        track = slider.bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + share * track["width"], track["y"], steps=3)
        self.page.mouse.up()


@pytest.fixture(scope="session")
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    reason = "the browser tests need Chromium on PATH, such as Debian's package chromium"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


@pytest.fixture(scope="session")
def lab(chromium, output_dir, tmp_path_factory):
    """The real workbench after Run All Cells, with the cells of `extra_cells.txt` below it."""
    from playwright.sync_api import expect, sync_playwright

    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex(16)
    folder = shutil.copytree(output_dir, home / "runs")
    notebook = nbformat.read(ROOT / "notebooks" / "workbench.ipynb", 4)
    notebook.cells[1].source += f"\nprofile, output_dir = 'tiny', {str(folder)!r}"
    extra = Path(__file__).with_name("extra_cells.txt").read_text(encoding="utf-8")
    notebook.cells += map(nbformat.v4.new_code_cell, extra.strip().split("\n---\n"))
    nbformat.write(notebook, home / "workbench.ipynb")
    # Draw every cell, not only those in view, so that any of them can be found.
    for name, values in {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false"},
    }.items():
        path = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values), encoding="utf-8")
    own = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    env = os.environ | {name: str(home / part) for name, part in own.items()}
    env |= {"JUPYTER_TOKEN": token, "HF_HUB_OFFLINE": "1", "RLHF_NB_HEADLESS": "0"}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "log.txt").open("wb") as log:
        server = psutil.Popen(command, cwd=home, env=env, stdout=log, stderr=log)
    try:
        url = _address(server, home)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            page.set_default_timeout(60_000)
            expect.set_options(timeout=60_000)
            page.goto(f"{url}lab/tree/workbench.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()
            page.get_by_role("menuitem", name="Run", exact=True).click()
            page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
            last = page.locator(".jp-CodeCell .jp-InputPrompt").last
            failure = page.locator(".jp-OutputArea-output", has_text="Traceback")
            expect(last.filter(has_text=re.compile(r"\d")).or_(failure)).to_be_attached(
                timeout=240_000
            )
            assert failure.all_inner_texts() == []
            yield Lab(page, folder)
            browser.close()
    finally:
        ours = [*server.children(recursive=True), server] if server.poll() is None else []
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours)


def _address(server, home):
    """Where the server listens, which it writes down once it has found a free port."""
    for _ in range(1200):
        assert server.poll() is None, (home / "log.txt").read_text(encoding="utf-8")
        for path in home.glob("runtime/jpserver-*.json"):
            with suppress(ValueError):  # it is still being written
                return json.loads(path.read_text(encoding="utf-8"))["url"]
        time.sleep(0.1)
    raise AssertionError("JupyterLab did not start.")
