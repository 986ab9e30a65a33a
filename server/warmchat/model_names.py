"""The kinds of model name that both the server's allow list and the loaders must tell apart."""

OLLAMA_PREFIX = "ollama:"


def is_ollama_name(name: str) -> bool:
    return name.startswith(OLLAMA_PREFIX)
