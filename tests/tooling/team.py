"""A team's overlay, beside a toy checkout."""

from toy import snapshot, texts

SETTINGS = 'label = "acme"\nrevision = 2\n'
INFO = "dist-info"
LOCK = "requirements-image-cuda.txt"


class Team:
    """Its commands must leave our files as they are."""

    def __init__(self, checkout):
        self.checkout = checkout
        self.folder = checkout.root.parent / "the team's overlay"
        self.variable = f"OVERLAY={self.folder}"
        self.write("overlay.toml", SETTINGS)

    @property
    def wheel(self):
        """Its newest one in dist/."""
        return next(path for path in self.checkout.wheels() if ".acme." in path.name)

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        data = text.encode() if isinstance(text, str) else text
        (self.folder / path).write_bytes(data)

    def read(self, path):
        return (self.folder / path).read_bytes().decode()

    def set(self, lines):
        self.write("overlay.toml", f"{SETTINGS}{lines}\n")

    def add_patch(self, name, text):
        self.write(f"0.35.0/{name}", text)
        with (self.folder / "0.35.0/series").open("a") as series:
            series.write(f"{name}\n")

    def snapshot(self):
        return snapshot(self.folder)

    def make(self, *args):
        ours = self.checkout.snapshot("patches"), self.checkout.snapshot("docs")
        output = self.checkout.make(*args, self.variable)
        assert ours == (
            self.checkout.snapshot("patches"),
            self.checkout.snapshot("docs"),
        )
        return output

    def fails(self, *args):
        before = self.snapshot(), self.checkout.snapshot("patches")
        output = self.checkout.fails(*args, self.variable)
        assert before == (self.snapshot(), self.checkout.snapshot("patches"))
        return output

    def refuses(self, *args):
        before = self.snapshot()
        message = self.checkout.refuses(*args, self.variable)
        assert self.snapshot() == before
        return message

    def built(self):
        """The text files of a newly built wheel."""
        self.make("wheel")
        return texts(self.wheel)


def diff(path, old, new):
    """A plain diff of a file of one line."""
    return f"--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


def lock_dependencies(checkout, index):
    """Our lock, and an index that has since got newer versions."""
    locked = {"aiohttp": "3.14.4", "fastapi[standard]": "1", "torch": "2.14.0"}
    locked |= {"lm-format-enforcer": "1", "ray": "1"}
    for name, version in locked.items():
        index.publish(name.partition("[")[0], version)
    lines = "".join(f"{name}=={version}\n" for name, version in locked.items())
    checkout.write(f"patches/0.35.0/{LOCK}", lines)
    index.publish("aiohttp", "3.14.5", "yarl")
    index.publish("yarl", "1")
    index.publish("ray", "2")
