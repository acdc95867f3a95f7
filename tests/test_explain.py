"""`tilery explain`, with its page opened in headless Chromium."""

import itertools
import json
import os
import re
import subprocess
import sys
import urllib.parse

import onnx
from samples import Perceptron, generate_normal, parse_model, run_command

EXPLAIN = [sys.executable, "-m", "tilery", "explain", "--seconds", "0"]
CHROMIUM = [
    os.environ.get("CHROMIUM", "chromium"),
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    # Chromium's sandbox refuses to run as root.
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
PAGE_DRIVER_SCRIPT = """<script type="module">
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((element) => element.textContent);
const press = (selector, label) => all(selector + " button").find((button) => button.textContent === label).click();
const listing = (tab) => (press("#tabs", tab), texts("#listing")[0]);
const find = (text) => Object.assign(all("#find")[0], { value: text }).dispatchEvent(new Event("input"));
const data = JSON.parse(texts("#data")[0]);
document.body.dataset.seen = encodeURIComponent(JSON.stringify((() => { %s })()));
</script>"""


def inspect_report(model, directory, actions, *options):
    """Explains `model`, runs the JavaScript `actions` in the page, and gives what they return."""
    page = directory / "report.html"
    onnx.save(model, directory / "model.onnx")
    run_command([*EXPLAIN, directory / "model.onnx", "-o", page, *options])
    page.write_bytes(page.read_bytes() + (PAGE_DRIVER_SCRIPT % actions).encode())
    document = run_command([*CHROMIUM, f"--user-data-dir={directory / 'browser'}", "--dump-dom", page.as_uri()])
    return json.loads(urllib.parse.unquote(re.search(r'<body data-seen="(.*?)"', document)[1]))


def test_the_page_shows_each_kernel_with_its_nodes_as_text(tmp_path):
    model = Perceptron().proto
    names = ["</script><b>first</b>", "<!--<script> a & b {data}", "第三 <i>"]
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    actions = """
        press("#columns", "#");
        const tabs = ["Nodes", "Trace", "Loop nest", "Assembly"];
        const kernels = all("#rows tr").slice(0, -1).map((row) => (row.click(), tabs.map(listing)));
        return {
            kernels,
            title: texts("h1"),
            foreign: all("b, i, [src], [href]").length,
            dots: all("#roofline circle").map((dot) => dot.cy.baseVal.value),
            chosen: all(".chosen").map((element) => element.tagName),
            tensors: texts("#memory rect:not(.workspace)"),
        };"""
    seen = inspect_report(model, tmp_path, actions, "--shape", "x=100x64")
    assert (seen["title"], seen["foreign"]) == (["model.onnx"], 0)
    (first_nodes, *_), (second_nodes, *_) = seen["kernels"]
    assert names[0] in first_nodes and names[1] in first_nodes and names[2] in second_nodes
    for _, trace, loops, assembly in seen["kernels"]:
        assert "s.vectorize(" in trace and "T.vectorized(" in loops and re.search("vfmadd|fmla", assembly)
    assert len(seen["dots"]) == 2 and all(0 < height < 240 for height in seen["dots"])
    assert {"circle", "TR"} <= set(seen["chosen"])
    assert len(seen["tensors"]) == 1 and seen["tensors"][0].endswith("102 kB, launches 0 to 1")


def test_large_model_is_searchable_and_paginated(tmp_path):
    layers = 700
    layer = "m{0} = MatMul(x{0}, w) t{0} = Relu(m{0}) x{1} = Add(t{0}, x{0}) "
    body = "".join(layer.format(number, number + 1) for number in range(layers))
    model = parse_model(
        f"g (float[4, 16] x0) => (float[4, 16] x{layers}) {{ {body} }}", w=generate_normal(16, 16) / 1e4
    )
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/"
    actions = """
        const counts = [all("#rows tr").length, (all("#more")[0].click(), all("#rows tr").length)];
        find("/M613/");
        const found = texts("#rows td:last-child");
        return { counts, found, launches: data.profile.launches.length, ...data.memory };"""
    seen = inspect_report(model, tmp_path, actions)
    assert seen["launches"] >= layers and seen["counts"] == [200, 400]
    assert len(seen["found"]) == 1 and "/m613/" in seen["found"][0]

    allocations = seen["allocations"]
    assert len(allocations) >= layers - 1 and all(x["offset"] + x["bytes"] <= seen["arena_bytes"] for x in allocations)
    for a, b in itertools.combinations(allocations, 2):
        assert (
            a["last"] < b["first"] or a["offset"] + a["bytes"] <= b["offset"] or b["offset"] + b["bytes"] <= a["offset"]
        )


def test_a_model_with_no_kernels_has_a_page(tmp_path):
    seen = inspect_report(parse_model("g (float[2] x) => (float[2] x) {}"), tmp_path, 'return texts("#matches")')
    assert seen[0].startswith("1 of 1 rows, ")


def test_host_steps_are_rows_and_shares_add_up_to_the_run(tmp_path):
    model = parse_model("g (float[1000] x) => (int64[1, ?] y) { positive = Relu(x) y = NonZero(positive) }")
    actions = """
        press("#columns", "#");
        all("#rows tr")[1].click();
        const [shares, nodes] = [texts("#rows td:nth-child(3)"), texts("#rows td:last-child")];
        return { shares, nodes, isKernelHidden: all("#kernel")[0].hidden };"""
    seen = inspect_report(model, tmp_path, actions)
    assert seen["nodes"][1].endswith("(host NonZero)") and seen["nodes"][2] == "runtime overhead"
    assert abs(sum(float(share.removesuffix("%")) for share in seen["shares"]) - 100) < 0.2
    assert seen["isKernelHidden"]


def test_a_page_that_cannot_be_written_is_named(tmp_path):
    command = [*EXPLAIN, Perceptron().save(tmp_path), "-o", tmp_path / "absent/report.html"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 5 and "absent/report.html" in done.stderr
