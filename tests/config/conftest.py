import pytest

from moorage.core.config.loading import start
from moorage.sdk import ConfigError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "moorage.toml"


@pytest.fixture
def read(path):
    """Save some text or bytes as the config file, and start from it with only the given variables."""

    def read(content="", **variables):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return start(str(path), {"MOORAGE_HOME": str(path.parent / "home"), **variables})

    return read


@pytest.fixture
def refusal(read, path):
    """The message that a bad file gets, without the file's folder."""

    def refusal(content, **variables):
        with pytest.raises(ConfigError) as raised:
            read(content, **variables)
        return str(raised.value).replace(str(path), path.name)

    return refusal


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a plugin under a real entry point."""

    def install(name, source):
        module, site = f"{name}_{tmp_path.name}", tmp_path / f"site-{name}"
        info = site / f"{module}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[moorage]\n{name} = {module}\n")
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)

    return install
