import hashlib
import json
import zipfile

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from toy import FILES, INFO, OFFICIAL, record_line

RECORD, SBOM = f"{INFO}/RECORD", f"{INFO}/sboms/vllm-patches.cdx.json"


def bill(checkout):
    return checkout.read_wheel("dist-info/sboms/vllm-patches.cdx.json")


def test_the_sbom(checkout):
    bug = "https://example.org/issues/1?a=b"
    checkout.replace("patches/0.35.0/mask.patch", "Test:", f"Bug: {bug}\nTest:")
    checkout.replace("patches/0.35.0/late.patch", "Pending", "Backport 0.36.0")
    text = bill(checkout)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    found = json.loads(text)
    pedigree = found["metadata"]["component"]["pedigree"]
    (upstream,) = pedigree["ancestors"]
    assert upstream["purl"] == f"pkg:pypi/vllm@0.35.0?file_name={OFFICIAL}"
    assert sha256_of(upstream) == hashlib.sha256(FILES[OFFICIAL]).hexdigest()
    kinds = {p["resolves"][0]["id"]: p["type"] for p in pedigree["patches"]}
    assert kinds["late.patch"] == "backport" and kinds["mask.patch"] == "unofficial"

    patches = {patch["name"]: patch for patch in found["components"]}
    assert set(patches) == {"cpu-build.patch", "mask.patch", "late.patch"}
    for name, patch in patches.items():
        data = (checkout.release / name).read_bytes()
        assert sha256_of(patch) == hashlib.sha256(data).hexdigest()
    mask = patches["mask.patch"]
    assert [link["url"] for link in mask["externalReferences"]] == [bug]
    assert [fact["value"] for fact in mask["properties"]] == ["2", "Pending"]
    (added,) = mask["components"]
    assert sha256_of(added) == hashlib.sha256(b"IDS = [1]\n").hexdigest()


def sha256_of(component):
    (only,) = component["hashes"]
    assert only["alg"] == "SHA-256"
    return only["content"]


def test_the_series_digest_covers_added_files(checkout):
    before = json.loads(bill(checkout))
    checkout.write("patches/files/vllm/mask.py", "IDS = [2]\n")
    after = json.loads(bill(checkout))
    assert before["serialNumber"] != after["serialNumber"]
    digests = [b["metadata"]["component"]["properties"] for b in (before, after)]
    assert digests[0] != digests[1]


def test_it_lists_what_differs_from_the_official_wheel(checkout):
    checkout.make("wheel")
    lines = checkout.make("verify", "WHEEL=dist/*.whl").splitlines()
    assert [line.strip() for line in lines if line.startswith("  ")] == [
        f"changed {INFO}/METADATA  (stamp)",
        f"changed {RECORD}  (stamp)",
        f"added   {INFO}/licenses/NOTICE  (stamp)",
        f"added   {SBOM}  (stamp)",
        "changed vllm/_version.py  (stamp)",
        "changed vllm/engine.py  (mask.patch, late.patch)",
        "added   vllm/mask.py  (mask.patch)",
        "changed vllm/sampler.py  (mask.patch)",
    ]
    assert lines[-1].endswith(hashlib.sha256(checkout.wheel.read_bytes()).hexdigest())


def rewrite(wheel, changes, honest_record):
    with zipfile.ZipFile(wheel) as old:
        entries = {entry.filename: entry for entry in old.infolist()}
        members = {name: old.read(name) for name in entries}
    members |= {name: change(members.get(name)) for name, change in changes.items()}
    members = {name: data for name, data in members.items() if data is not None}
    if honest_record:
        lines = [record_line(*item) for item in members.items() if item[0] != RECORD]
        members[RECORD] = "\n".join([*lines, f"{RECORD},,\n"]).encode()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in members.items():
            new.writestr(entries.get(name, name), data, compresslevel=9)


def test_a_changed_wheel(checkout):
    checkout.make("wheel")
    good, verify = checkout.wheel.read_bytes(), ["verify", f"WHEEL={checkout.wheel}"]
    kernel = "vllm/_C.abi3.so"
    for changes, honest_record, message in [
        ({kernel: lambda data: b"!" + data[1:]}, True, f"{kernel}: its bytes differ"),
        ({"vllm/mask.py": lambda _: b"IDS = []\n"}, True, "mask.py: its bytes differ"),
        ({"start.pth": lambda _: b""}, True, "start.pth: an extra file"),
        ({"start.pth": lambda _: b""}, False, "start.pth: an extra file"),
        ({"vllm/windows.py": lambda _: None}, True, "vllm/windows.py: missing"),
        (
            {RECORD: lambda data: data.replace(b"mask.py,sha256=", b"mask.py,md5=")},
            False,
            f"{RECORD}: its bytes differ",
        ),
        ({}, False, "the archive was rewritten"),
    ]:
        checkout.wheel.write_bytes(good)
        rewrite(checkout.wheel, changes, honest_record)
        assert message in checkout.refuses(*verify)

    checkout.wheel.write_bytes(good.replace(b"MASK = True", b"MASK = None"))
    assert "damaged at vllm/sampler.py" in checkout.refuses(*verify)
    checkout.wheel.write_bytes(good[:-100])
    assert "damaged at its list of files" in checkout.refuses(*verify)
    checkout.wheel.write_bytes(good)
    with pytest.warns(match="Duplicate"), zipfile.ZipFile(checkout.wheel, "a") as wheel:
        wheel.writestr("vllm/mask.py", "IDS = [1]\n")
    assert "vllm/mask.py: it is there twice" in checkout.refuses(*verify)


def test_a_wheel_of_another_series(checkout):
    checkout.make("wheel")
    checkout.replace("patches/0.35.0/series", "late.patch", "")
    refusal = checkout.refuses("verify", "WHEEL=dist/*")
    assert "another series: this one gives 0.35.0+patched.1.1.h" in refusal


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "Name the wheel"),
        ("lost.whl", "No such file"),
        ("Makefile", "is no wheel's name"),
        (OFFICIAL, "is no patched vLLM wheel"),
    ],
)
def test_something_else(checkout, name, message):
    checkout.write(OFFICIAL, "")
    assert message in checkout.refuses("verify", f"WHEEL={name}")
