"""`harness diff`."""

import gzip
import itertools
import json
import sys

import pytest

from harness.cli.log_files import numbered_lines
from harness.cli.main import main
from harness.graphs.diff import partners
from harness.graphs.saved import UnreadableLogError
from harness.model import limits


def record(op="sin", symbol="s77", title="AFTER POST GRAD"):
    return f"""TRACED GRAPH
 ===== {title} =====
 /site/graph_module.py class <lambda>(torch.nn.Module):
    def forward(self, arg0_1: "Sym({symbol})", arg1_1: "f32[{symbol}][1]cpu"):
         # File: model.py:{len(symbol)} in forward, code: return x.{op}()
        {op}: "f32[{symbol}][1]cpu" = torch.ops.aten.{op}.default(arg1_1);  arg1_1 = None

        mul: "f32[{symbol}][1]cpu" = torch.ops.aten.mul.Tensor({op}, 2);  {op} = None
        return (mul,)

""".split("\n")[:-1]


def prefixed(lines, pid=7, before="", artifact="post_grad_graphs"):
    own = f"V0301 10:11:12.131000 {pid} torch/_inductor/compile_fx.py:12] [0/0] [__{artifact}] "
    return [before + own + line for line in lines]


PLAIN = [*record(), *record("cos")]
NOISE = ["INFO 03-01 loading weights", '    File "x.py", line 3', "", "100%|###| 1/1\r", "é"]


@pytest.fixture
def diff(tmp_path, capsys):
    def run(old, new, *options):
        for name, log in (("a.log", old), ("b.log", new)):
            data = log if isinstance(log, bytes) else ("\n".join(log) + "\n").encode()
            (tmp_path / name).write_bytes(data)
        status = main(["diff", *options, str(tmp_path / "a.log"), str(tmp_path / "b.log")])
        return status, "".join(capsys.readouterr())

    return run


def alternating(*logs):
    return [line for lines in zip(*logs, strict=False) for line in lines]


BAR = " 50%|#####     | 1/2 [00:01<00:01,  1.00it/s]"
OUTPUT = ["[__main__] hi", "x [repeated 2x across cluster]", "===== epoch 1 =====", " " * 8 + "##"]


def in_docker(lines):
    """Docker cuts a long line into records, between which the other stream may write."""
    other = json.dumps({"log": "step 1\n", "stream": "stdout"})
    pieces = (piece for line in lines for piece in (line[:99], line[99:] + "\n"))
    return alternating([json.dumps({"log": x, "stream": "stderr"}) for x in pieces], [other] * 99)


def as_trace(lines, rank=None):
    head = "V0301 10:11:12.131000 7 torch/_inductor/compile_fx.py:12] "

    def heading(name):
        ranked = {} if rank is None else {"rank": rank}
        return head + json.dumps({"artifact": {"name": name}, **ranked, "has_payload": "0"})

    payload = [f"\t{line}" for line in record("tan")[2:]]
    found = [heading("before_post_grad_graph"), *payload]
    for line in lines:
        if line == "TRACED GRAPH":
            found.append(heading("inductor_post_grad_graph"))
        elif "=====" not in line:
            found.append("\t" + line.replace(" /site/graph_module.py ", ""))
    return found


FORMS = {
    "gzip": lambda lines: gzip.compress("\n".join(prefixed(lines)).encode()),
    "Docker's JSON": lambda lines: in_docker(prefixed(lines)),
    "Docker's JSON, no prefix": in_docker,
    "TORCH_TRACE": as_trace,
    "terminal codes": lambda lines: [f"\x1b[2K{x}\x1b[K\x1b(B\x1b]0;a\x07\x1b[?25h" for x in lines],
    "bars": lambda lines: [BAR + x if x.startswith("    ") else x for x in lines],
    "padded bars": lambda lines: [f"{BAR}   {x}" if "aten" in x else x for x in lines],
    "another logger": lambda lines: ["[__main__] hi " + x for x in prefixed(lines)],
    "long bars": lambda lines: ["#" * 700 + x for x in prefixed(lines)],
    "no prefix": lambda lines: lines,
    "torch's prefix": prefixed,
    "first line only": lambda lines: [
        f"2026-03-01 10:11:12,131 - DEBUG - {line}" if line == "TRACED GRAPH" else line
        for line in lines
    ],
    "torch 2.2": lambda lines: [
        f"[2024-03-01 10:11:12,131] [0/0] torch._inductor.compile_fx.__post_grad_graphs: [INFO] {x}"
        for x in lines
    ],
    "docker": lambda lines: prefixed(lines, before="2026-03-01T10:11:12.123456789Z "),
    "timestamps alone": lambda lines: [f"2026-03-01T10:11:12.1234567Z {line}" for line in lines],
    "vLLM": lambda lines: prefixed(lines, before="\x1b[1;36m(Worker_TP0 pid=7)\x1b[0;0m "),
    "colour": lambda lines: [x.replace("mul", "\x1b[32mmul\x1b[0m") for x in prefixed(lines)],
    "CRLF": lambda lines: [f"{line}\r" for line in prefixed(lines)],
    "UTF-16": lambda lines: "\r\n".join(prefixed(lines)).encode("utf-16"),
    "UTF-16 with no mark": lambda lines: "\r\n".join(prefixed(lines)).encode("utf-16-le"),
    "Latin-1": lambda lines: "\n".join(["é", *prefixed(lines)]).encode("latin-1"),
    "other output": lambda lines: alternating(prefixed(lines), itertools.cycle(NOISE)),
    "other output, no prefix": lambda lines: alternating(lines, itertools.cycle(NOISE)),
    "other artifacts": lambda lines: [
        *prefixed(record("tan", title="__compiled_fn_1"), artifact="graph_code"),
        *prefixed(lines),
        *prefixed(["    x = 1"], artifact="output_code"),
    ],
    "ranks": lambda lines: alternating(
        prefixed(lines, 7, "[rank0]:"), ["", *prefixed(lines, 8, "[rank1]:")]
    ),
    "ranks alone": lambda lines: alternating(*([f"[rank{n}]:{x}" for x in lines] for n in (0, 1))),
    "a warning, no prefix": lambda lines: [*lines[:9], "  warnings.warn(", " 10%|#", *lines[9:]],
    "unterminated output": lambda lines: [
        f"rank=8 compiling{x}" if x.endswith("GRAPH") else x for x in prefixed(lines)
    ],
    "Ray": lambda lines: [f"{x} [repeated 3x across cluster]" for x in prefixed(lines)],
    "another order": lambda lines: lines[10:] + lines[:10],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_logs_as_people_have_them(diff, form):
    status, output = diff(PLAIN, form([*record(symbol="s5"), *record("cos", "s5")]))
    assert (status, "No difference" in output) == (0, True)
    status, output = diff(PLAIN, form([*record(), *record("exp")]))
    assert status == 1 and "1. [change] `aten.cos` became `aten.exp`" in output
    assert " 2. " not in output


def test_a_statement_inside_other_output_is_never_skipped_in_silence(diff):
    write = "        write = torch.ops.lib.write.default(mul);  write = None"
    for line, status, said in [
        (BAR + write, 1, "`lib.write` is new"),
        (BAR + write[12:], 2, "has a statement on line 19 that cannot be read"),
        ("12: " + write, 2, "has a statement on line 19 that cannot be read"),
        (write.replace("(mul)", "(mul, '[__a]')"), 1, "`lib.write` is new"),
        *((other + write, 1, "`lib.write` is new") for other in OUTPUT),
        ("    torch.ops.lib.write(x)", 0, "No difference"),  # From a traceback.
    ]:
        result = diff(PLAIN, [*PLAIN[:-2], line, *PLAIN[-2:]])
        assert result[0] == status and said in result[1]


def test_a_folder_of_traces(tmp_path, capsys):
    for name, ops in (("a", ["sin", "cos"]), ("b", ["sin", "exp"]), ("empty", [])):
        (tmp_path / name).mkdir()
        for rank, op in enumerate(ops):
            file = tmp_path / name / f"dedicated_log_torch_trace_rank_{rank}_x.log"
            file.write_text("\n".join(as_trace(record(op), rank)))
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    output = capsys.readouterr().out
    assert "rank_1_x.log:10 [rank 1]" in output and "at model.py:3: return x.exp()" in output
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "empty")]) == 2
    assert "has no file dedicated_log_torch_trace*" in capsys.readouterr().err


def test_among_many_changed_graphs_each_meets_few_and_finds_its_partner(diff, monkeypatch):
    def graphs(factor):
        each = (record(f"op{n}") for n in range(300))
        return [[line.replace(", 2)", f", {factor})") for line in lines] for lines in each]

    compared, candidates = [], partners._candidates

    def counted(*sides):
        compared.extend(pairs := list(candidates(*sides)))
        return pairs

    monkeypatch.setattr(partners, "_candidates", counted)
    status, output = diff([*itertools.chain(*graphs(2))], [*itertools.chain(*graphs(3)[::-1])])
    assert status == 1 and "2 became 3: 300 graphs" in output and len(compared) < 300 * 50


def test_running_out_of_memory_is_not_called_nesting(diff, monkeypatch):
    def parse(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("ast.parse", parse)
        status, output = diff(record("erf"), PLAIN)
    assert status == 2 and "out of memory" in output and "nested" not in output


@pytest.mark.skipif(sys.platform == "win32", reason="It has no endless file.")
def test_an_endless_line(capsys):
    assert main(["diff", "/dev/zero", "/dev/zero"]) == 2
    assert "line 1 is larger than the limit" in capsys.readouterr().err


def test_a_change_on_one_rank(diff):
    def ranks(*ops):
        return alternating(*(prefixed(record(op), n, f"[rank{n}]:") for n, op in enumerate(ops)))

    status, output = diff(ranks("sin", "cos"), ranks("sin", "sin"), "-v")
    assert status == 1 and "[rank 1]" in output and "[rank 0]" not in output
    assert "\n-    t0: f32[s0][1] = aten.cos(arg0)" in output


def test_changed_graphs_find_their_partners_in_any_order(diff):
    new = [line.replace(", 2)", ", 3)") for line in [*record("cos"), *record()]]
    status, output = diff(PLAIN, new)
    assert status == 1 and "2 became 3: 2 graphs" in output and "in 1 group" in output


def test_a_graph_on_one_side_only(diff):
    status, output = diff(PLAIN, [*PLAIN, *record()])
    assert status == 1 and "a graph is only in" in output


def test_a_log_cut_anywhere_in_its_last_graph_says_so_and_is_never_the_same(diff):
    first, last = ("\n".join(prefixed(record(op))) + "\n" for op in ("sin", "cos"))
    for end in range(last.index("GRAPH") + 5, last.index("(mul,)") + 6):
        status, output = diff(PLAIN, (first + last[:end]).encode())
        assert status in (1, 2) and "cut short" in output, last[:end]


def test_what_is_lost_is_never_the_same(diff):
    ranks = [prefixed(record(op), n, f"[rank{n}]:") for n, op in enumerate(["sin", "cos"])]
    both = [*ranks[0], *ranks[1]]
    for at, status in ((4, 0), (5, 2)):  # Rank 1 cuts into a comment, or into a statement.
        head, tail = ranks[0][at][:-9], ranks[0][at][-9:]
        mixed = [*ranks[0][:at], head + ranks[1][0], *ranks[1][1:], tail, *ranks[0][at + 1 :]]
        assert diff(both, mixed)[0] == status
    status, output = diff([x.replace("cos", "sin") for x in both], ranks[0])
    assert status == 2 and "no graph of rank 1" in output
    for lines in (PLAIN, prefixed(PLAIN)):
        status, output = diff(lines[4:], lines[4:])
        assert status == 2 and "lost its beginning" in output


def test_a_graph_that_leaves_the_gpu_and_integers_that_trade_places(diff):
    on_gpu = [line.replace("cpu", "cuda:0") for line in PLAIN]
    assert diff(on_gpu, PLAIN)[0] == 0 and diff(on_gpu, on_gpu[:10] + PLAIN[10:])[0] == 1
    second = [
        x.replace('cuda:0" = torch.ops.aten.mul', 'cuda:1" = torch.ops.aten.mul') for x in on_gpu
    ]
    assert diff(on_gpu, second)[0] == 1
    assert diff(on_gpu, [x.replace("cuda:0", "cuda:3") for x in on_gpu])[0] == 0
    sizes = [x.replace("self, ", 'self, n: "Sym(s1)", m: "Sym(s2)", ') for x in record()]
    old, new = ([x.replace(", 2)", f", {pair})") for x in sizes] for pair in ("n, m", "m, n"))
    assert diff(old, new)[0] == 1


def test_a_cut_before_a_subgraph(diff):
    cond = [
        "        true_graph_0 = self.true_graph_0",
        "        cond = torch.ops.higher_order.cond(mul, true_graph_0, true_graph_0, ())",
    ]
    assert "cut short" in diff(PLAIN, [*record(), *record()[:-2], *cond, *record()[-2:]])[1]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (NOISE, "no whole graph was found"),
        (gzip.compress("\n".join(PLAIN).encode())[:-20], "ended before the end-of-stream"),
        ([*in_docker(PLAIN), '{"log": "  x = torch'], "is not a whole record of Docker's"),
        ([*as_trace(PLAIN)[:-2]], "on line 19 is cut short"),
        (b"", "no whole graph was found"),
        (bytes(range(256)), "no whole graph was found"),
        (record(title="Forward graph 0"), "has no post_grad graphs"),
        (
            [*record(), *(x.replace("= torch", "= = torch") for x in record("cos"))],
            "cannot be read",
        ),
    ],
)
def test_trouble_is_status_2(diff, log, cause):
    status, output = diff(PLAIN, log)
    assert status == 2 and cause in output


def test_a_missing_file(tmp_path, capsys):
    assert main(["diff", str(tmp_path / "gone.log"), str(tmp_path)]) == 2
    assert "gone.log: No such file" in capsys.readouterr().err


@pytest.mark.parametrize("limit", ["LOG_BYTES", "GRAPH_BYTES"])
def test_limits_on_size(diff, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 200)
    status, output = diff(PLAIN, PLAIN)
    assert status == 2 and "larger than the limit" in output


@pytest.mark.parametrize(
    "deep", ["[" * 60 + "2" + "]" * 60, "(" * 999, "2+" * 99999 + "2", "-" * 9999 + "2"], ids=len
)
def test_limits_on_nesting(diff, deep):
    nested = [line.replace(", 2)", f", {deep})") for line in record("cos")]
    status, output = diff(PLAIN, [*record(), *nested])
    assert status == 2 and "nested more than 50 deep" in output and len(output) < 1000


def test_a_gzip_log_past_the_limit_is_refused_before_a_line_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOG_BYTES", 200)
    (file := tmp_path / "log.gz").write_bytes(gzip.compress(b"\n" * 200))
    assert len(list(numbered_lines(str(file)))) == 200
    file.write_bytes(gzip.compress(b"\n" * 201))
    with pytest.raises(UnreadableLogError, match="larger than the limit"):
        next(numbered_lines(str(file)))
