"""Draw the course's diagrams, and attach each to the notebook cell that names it.

Attachments travel with a notebook, so they show in JupyterLab, on GitHub and in a run's report.
"""

import base64
import io
import re
from pathlib import Path

import nbformat
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from PIL import Image

HERE = Path(__file__).parent
Box = tuple[float, float, str, str]  # its centre, its text and its kind
KINDS = {
    "text": ("#ffffff", "#555555"),
    "frozen": ("#e6e6e6", "#555555"),
    "trains": ("#cfe6f5", "#0072B2"),
    "here": ("#ffe3c9", "#D55E00"),
}


def diagram(boxes: dict[str, Box], arrows: str, note: str, height: float = 0.62) -> bytes:
    """`arrows` is like `a>b c~a`, where ~ is the dashed arrow of a gradient."""
    top = max(y for _, y, _, _ in boxes.values()) + height / 2 + 0.12
    bottom = min(y for _, y, _, _ in boxes.values()) - height / 2 - 0.38
    figure = Figure(figsize=(9.4, top - bottom), facecolor="white")
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-0.9, 8.5), ylim=(bottom, top))
    ax.axis("off")
    shapes = {}
    for name, (x, y, text, kind) in boxes.items():
        face, edge = KINDS[kind]
        corner, line = (x - 0.7, y - height / 2), 2.5 if kind == "here" else 1
        shapes[name] = FancyBboxPatch(
            corner, 1.4, height, "round,pad=0.03", fc=face, ec=edge, lw=line
        )
        ax.add_patch(shapes[name])
        ax.text(x, y, text, ha="center", va="center", fontsize=9.5)
    for start, kind, end in re.findall(r"(\w+)([>~])(\w+)", arrows):
        colour = "#0072B2" if kind == "~" else "#555555"
        style = {"arrowstyle": "-|>", "mutation_scale": 13, "color": colour}
        ends = {"patchA": shapes[start], "patchB": shapes[end], "ls": "--" if kind == "~" else "-"}
        ax.add_patch(FancyArrowPatch(boxes[start][:2], boxes[end][:2], **style, **ends))
    ax.text(-0.72, bottom + 0.12, note, fontsize=9, color="#444444")
    figure.savefig(drawn := io.BytesIO(), format="png", dpi=100)
    Image.open(drawn).convert("RGB").quantize(48).save(small := io.BytesIO(), "PNG", optimize=True)
    return small.getvalue()


def course_map(here: str = "") -> bytes:
    places = {
        "base": (0, 1.5, "Pretrained\nmodel"),
        "start": (1.9, 1.5, "Warm start:\nthe reference"),
        "foundations": (0, 0.55, "00 The aim:\nreward − β KL"),
        "tune": (3.8, 1.5, "Tune the policy\non feedback"),
        "tuned": (5.7, 1.5, "Tuned\npolicy"),
        "compare": (7.6, 1.95, "08 Which\nmethod is best?"),
        "overopt": (7.6, 1.05, "09 When is it\ntoo much?"),
        "evaluator": (1.9, 0.55, "01 Principles,\nan evaluator"),
        "relabel": (3.8, 0.55, "02 Pairs, a\nreward model"),
        "checked": (5.7, 0.55, "Answers that a\nprogram checks"),
        "scratch": (0, -0.4, "10 From nothing,\nin plain code"),
        "human": (3.8, -0.4, "11 Real people's\npreferences"),
        "chat": (5.7, -0.4, "12 A real\nchat model"),
    }
    methods = {"ppo": "03 PPO", "vas": "04 VAS", "oaif": "05 Online DPO"}
    methods |= {"dpo": "06 Offline DPO", "grpo": "07 GRPO"}
    places |= {key: (0.7 + 1.55 * i, 2.85, text) for i, (key, text) in enumerate(methods.items())}
    boxes = {
        key: (x, y, text, "here" if key == here else "text" if text[0].isdigit() else "frozen")
        for key, (x, y, text) in places.items()
    }
    if here:
        x, y, text, kind = boxes[here]
        boxes[here] = x, y, f"{text}\n(you are here)", kind
    arrows = (
        "base>start start>tune tune>tuned tuned>compare tuned>overopt human>relabel chat>checked "
    )
    arrows += " ".join(f"{key}>tune" for key in (*methods, "evaluator", "relabel", "checked"))
    note = "Top: five ways to tune. Below: the aim, sources of feedback, and real data. Right: evaluation."
    return diagram(boxes, arrows, note)


def flow(grid: str, arrows: str) -> bytes:
    """A row of the grid has five cells, each `name: text`. * trains, and # is a frozen model."""
    boxes = {}
    for row, line in enumerate(grid.strip().splitlines()):
        for column, cell in enumerate(line.split("|")):
            if name := cell.partition(":")[0].strip():
                kind = {"*": "trains", "#": "frozen"}.get(name[0], "text")
                text = cell.partition(":")[2].strip().replace(" / ", "\n")
                boxes[name.lstrip("*#")] = 1.9 * column, -0.95 * row, text, kind
    note = "Blue: trains. Grey: frozen. White: data and formulas. Dashed: the gradient."
    return diagram(boxes, arrows, note, height=0.52)


FLOWS = {
    "gradient": (
        """*p: Policy | y: Sampled / replies | #r: Reward | s: Scores, less / β × log-ratio
        l: Loss / −A log π | | | a: Advantages""",
        "p>y y>r r>s s>a a>l l~p",
    ),
    "evaluator": (
        """q: Reply and / question | *e: Evaluator | p: P(yes), P(no) | s: Log-odds | r: Soft minimum / = reward
        w: Written / answer | l: Loss / −log π""",
        "q>e e>p p>s s>r w>l p>l l~e",
    ),
    "relabel": (
        """p: Chosen and / rejected reply | *m: Reward model | s: Two scores | n: New label / for the pair
        | l: Bradley–Terry / loss""",
        "p>m m>s s>n s>l l~m",
    ),
    "ppo": (
        """*p: Policy | y: Rollouts | #m: Reward model | s: Score on the / last token
        l: Clipped loss | a: Advantages / by GAE | t: A reward for / every token | k: KL charge on / every token | #r: Reference
        | *v: Value head | e: Squared error""",
        "p>y y>m m>s s>t k>t r>k t>a v>a a>l l~p t>e e~v",
    ),
    "vas": (
        """#r: Reference | y: Replies, / drawn once | #m: Reward | t: TD(λ) targets
        z: Logits of the / next token | g: Steered / logits | *v: Value model | l: Squared error""",
        "r>y y>m m>t t>l l~v r>z z>g v>g",
    ),
    "oaif": (
        """*p: Policy | y: Several / samples | #a: Annotator | b: Best and / worst
        l: DPO loss | | h: log π − log π_ref / of both | #r: Reference""",
        "p>y y>a a>b b>h r>h h>l l~p",
    ),
    "compare": (
        """#r: One starting / policy | *m: Each method, / at each setting | y: Replies to the / same prompts | #j: Gold judge | f: Quality / against KL
        | #w: One reward | | k: KL from / the start""",
        "r>m w>m m>y y>j j>f y>k k>f",
    ),
    "dpo": (
        """f: Fixed pairs | #r: Reference, / read once | h: Implicit rewards / β log(π/π_ref)
        | *p: Policy | | l: Bradley–Terry / loss""",
        "f>r f>p r>h p>h h>l l~p",
    ),
    "grpo": (
        """*p: Policy | y: A group of / replies | #c: Check of / the answer | s: Scores / 1, 0, 0, 1
        l: Clipped loss | | | a: Each against / its group""",
        "p>y y>c c>s s>a a>l l~p",
    ),
    "overopt": (
        """#g: Gold reward | l: Labelled pairs | *p: Proxy | b: Best of N / by the proxy | #j: Gold reward / of the pick
        | | #r: Reference | y: Pool of / replies""",
        "g>l l~p p>b r>y y>b b>j",
    ),
    "scratch": (
        """m: Messages | c: Chat template, / tokenizer | i: Ids of prompt / and reply | *p: Policy | z: Logits
        | | y: Labels: −100 / on the prompt | g: Shift, pick / and sum | l: Loss of SFT, / DPO or GRPO""",
        "m>c c>i i>p p>z i>y y>g z>g g>l l~p",
    ),
    "human": (
        """p: Chosen and / rejected reply | #e: Encoder / and counts | d: Difference / of features | *w: One weight / per feature
        | | | l: Bradley–Terry / loss""",
        "p>e e>d d>w d>l l~w",
    ),
    "chat": (
        """a: Answers | e: Edited by / a program | *s: Supervised / model | *p: Policy | b: Benchmark, / looked at last
        | | c: Checks, less / faults | y: A group of / replies""",
        "a>e e~s s>p p>y y>c c~p p>b",
    ),
}


def drawn(name: str) -> bytes:
    kind, _, which = name.removesuffix(".png").partition("-")
    return course_map(which) if kind == "map" else flow(*FLOWS[which])


def main() -> None:
    (HERE / "map.png").write_bytes(course_map())
    for path in sorted(HERE.parents[1].glob("notebooks/*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        for cell in notebook.cells:
            if names := re.findall(r"\(attachment:(.+?)\)", cell.source):
                pictures = (base64.b64encode(drawn(name)).decode() for name in names)
                cell.attachments = {
                    n: {"image/png": p} for n, p in zip(names, pictures, strict=True)
                }
        path.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
