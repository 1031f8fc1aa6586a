"""Whatever the kernel or the environment says, a parser gives a sound answer and never raises."""

from hypothesis import given
from hypothesis import strategies as st

from moorage.plugins.llama.backends.cpu.cgroups import parse_membership
from moorage.plugins.llama.backends.cpu.processors import parse_cpu_list
from moorage.plugins.llama.backends.cuda.builds import parse_version
from moorage.plugins.llama.backends.rocm import variables
from moorage.plugins.llama.backends.rocm.topology import Node, Pool
from moorage.plugins.llama.backends.sysfs import parse_table
from moorage.sdk import Problem

noise = st.text() | st.text("0123456789²٣,-.: \nGPU")
names = st.from_regex(r"[a-z_]{1,12}", fullmatch=True)
NODES = [Node(n, "", "gfx1100", f"GPU-{n:016x}", "", "", Pool(1, 1), Pool(1, 1), False) for n in range(4)]


@given(noise)
def test_no_text_breaks_a_parser(text):
    assert all(0 <= cpu < 8192 for cpu in parse_cpu_list(text))
    assert all(number >= 0 for number in parse_table(text).values())
    assert parse_membership(text, "cpu")[0] in ("", "cpu")
    assert parse_version(text) is None or text[0].isdigit()
    target = variables.effective_target(NODES[0], {variables.OVERRIDE: text})
    assert isinstance(target, Problem) or target.startswith("gfx")
    chosen = variables.select(NODES, text)
    assert len(set(chosen)) == len(chosen)


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 20))))
def test_cpu_lists_round_trip(runs):
    text = ",".join(f"{first}-{first + more}" if more else str(first) for first, more in runs)
    assert parse_cpu_list(text) == {first + step for first, more in runs for step in range(more + 1)}


@given(st.dictionaries(names, st.integers(0, 2**64 - 1)), st.sampled_from(["{} {}", "{}:\t  {} kB"]))
def test_tables_round_trip(table, form):
    assert parse_table("\n".join(form.format(*row) for row in table.items())) == table


@given(st.permutations(["0::/unified", "3:cpu,cpuacct:/a:b", "2:cpuset:/other", "1:name=systemd:/"]))
def test_a_version_1_controller_wins_wherever_it_is_listed(lines):
    assert parse_membership("\n".join(lines), "cpu") == ("cpu", "/a:b")
    assert parse_membership("\n".join(lines), "memory") == ("", "/unified")


@given(st.lists(st.tuples(st.sampled_from(NODES), st.booleans()), unique_by=lambda pair: pair[0]))
def test_cards_are_selected_by_index_or_uuid_in_the_order_given(wanted):
    value = ", ".join(node.uuid if by_uuid else str(node.number) for node, by_uuid in wanted)
    assert variables.select(NODES, value) == [node for node, _ in wanted]
