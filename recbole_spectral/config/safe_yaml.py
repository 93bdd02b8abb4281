"""A safe YAML loader that limits alias expansion and detects duplicate keys."""

import re
from itertools import chain
from typing import Any, NamedTuple, override

import yaml

_MAX_VALUE_COUNT = 1_000_000  # Per document, with all aliases expanded.


class DuplicateKey(NamedTuple):
    """A key that has two different values in one mapping. Line numbers start at 1."""

    key: str
    first_line: int
    second_line: int


class YamlLoader(yaml.SafeLoader):
    """A `SafeLoader` that reads `1e-4` as a float, as RecBole does, and a date as a string.

    Attributes:
        duplicate_keys: The duplicates in the loaded document, for the caller to report.
    """

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.duplicate_keys: list[DuplicateKey] = []
        self._value_counts: dict[yaml.Node, int] = {}

    @override
    def compose_node(self, parent: yaml.Node | None, index: int) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if not is_alias and isinstance(node, yaml.CollectionNode):
            children = node.value if isinstance(node, yaml.SequenceNode) else chain(*node.value)
            self._value_counts[node] = 1 + sum(map(self._count_values, children))
            if self._value_counts[node] > _MAX_VALUE_COUNT:
                raise yaml.YAMLError(f"its aliases expand to over {_MAX_VALUE_COUNT:,} values")
        return node

    def _count_values(self, node: yaml.Node) -> int:
        """Count the values in `node`, with its aliases expanded.

        A collection that has no count yet is still being composed, so this is a recursive alias.
        It counts as the maximum, which makes `compose_node` reject the document.
        """
        if isinstance(node, yaml.ScalarNode):
            return 1
        return self._value_counts.get(node, _MAX_VALUE_COUNT)

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        first_values: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.value == "dataset" and value.tag.endswith((":int", ":float")):
                value.tag = "tag:yaml.org,2002:str"  # A name such as 2024_01 keeps its spelling.
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                first = first_values.setdefault(key.value, value)
                if first is not value and repr(first) != repr(value):  # Nodes have no __eq__.
                    self.duplicate_keys.append(
                        DuplicateKey(key.value, first.start_mark.line + 1, key.start_mark.line + 1)
                    )
        return super().construct_mapping(node, deep)


YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)
YamlLoader.add_constructor("tag:yaml.org,2002:timestamp", YamlLoader.construct_yaml_str)
YamlLoader.add_constructor(
    "tag:yaml.org,2002:python/tuple",
    lambda loader, node: tuple(loader.construct_sequence(node)),  # type: ignore[arg-type]
)
