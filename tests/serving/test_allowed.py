import pytest

from warmchat.serving.pool.allowed import AllowedModels
from warmchat.settings import Settings


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("org/*", ["org/m-1.5b", "org/m:Q4_K_M"], ["org/", "org/a/b", "org/..", "org/.git", "Org/m", "org/m\n", 5]),
        ("*/*", ["a/b"], ["/etc", "../x", "./x", "~/x", "a/..", "a/b/c", "a", "", "a\\..\\..\\b/c", None]),
        ("/models/*.gguf", ["/models/a.gguf"], ["/models/../a.gguf", "/models/a/b.gguf", "/models/axgguf"]),
        ("*/*", ["a/b:Q4_0"], ["C:/Users", "C:../x"]),
        ("D:\\models\\*", ["D:\\models\\a"], ["D:\\models\\..", "D:\\models\\a\\b", "C:\\models\\a"]),
        ("org/*-small*", ["org/a-small", "org/a-small-it"], ["org/a-large", "org/" + "a" * 600 + "-small"]),
        ("org/[ab]?", ["org/[ab]?"], ["org/ax"]),
    ],
)
def test_a_pattern_matches_within_one_part_of_a_name(pattern, allowed, refused):
    models = AllowedModels(Settings(model="the/default", allow_model=[pattern]))
    assert [name for name in ["the/default", *allowed, *refused] if name in models] == ["the/default", *allowed]
