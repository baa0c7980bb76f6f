"""The token tree against its definition: a node for each distinct prefix."""

import random

from orchestrator.models.token_tree import TokenTree


def test_each_distinct_prefix_is_one_node_at_its_position():
    rng, tree, nodes = random.Random(0), TokenTree(), {}
    for _ in range(300):
        tokens = tuple(rng.choices([7, 8], [5, 1], k=rng.randint(0, 12)))
        prefixes = [tokens[: end + 1] for end in range(len(tokens))]
        assert tree.known_path(tokens) == [nodes[each] for each in prefixes if each in nodes]
        assert tree.add(tokens) == [nodes.setdefault(each, len(nodes)) for each in prefixes]
    assert tree.tokens == [prefix[-1] for prefix in nodes]
    assert tree.positions == [len(prefix) - 1 for prefix in nodes]
    assert [node for path, start in tree.branches for node in path[start:]] == list(nodes.values())


def test_a_last_token_that_is_computed_again_does_not_hide_the_first_copy():
    tree = TokenTree()
    tree.add([5, 6, 7])
    assert tree.add([5, 6], ends_from=3) == [0, 3]
    assert tree.add([5, 6, 7, 8], ends_from=3) == [0, 1, 2, 4]
