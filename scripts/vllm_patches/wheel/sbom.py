"""The wheel's CycloneDX bill of materials (PEP 770): upstream's file, and the patches.

It has no timestamp, and its serial number comes from its content.
"""

import hashlib
import re
import uuid

from cyclonedx.model import (
    ExternalReference,
    ExternalReferenceType,
    HashAlgorithm,
    HashType,
    Property,
    XsUri,
)
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import (
    Component,
    ComponentType,
    PatchClassification,
    Pedigree,
)
from cyclonedx.model.component import Patch as PedigreePatch
from cyclonedx.model.contact import OrganizationalEntity
from cyclonedx.model.issue import IssueClassification, IssueType
from cyclonedx.model.license import DisjunctiveLicense
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL

from ..series import whole
from ..series.apply import Applied
from ..series.patch import Patch
from ..series.pin import Artifact, Release
from ..series.sdist import Changes

NAME = "sboms/vllm-patches.cdx.json"


def render(
    release: Release, version: str, upstream: Artifact, applied: Applied
) -> bytes:
    """The bill of materials, as JSON."""
    original = _vllm(release.version, file_name=upstream.file)
    original.hashes.add(HashType(alg=HashAlgorithm.SHA_256, content=upstream.sha256))
    wheel = _vllm(version)
    wheel.properties.add(_property("series-digest", applied.digest))
    if overlay := release.overlay:
        wheel.supplier = OrganizationalEntity(name=overlay.label)
        wheel.properties.update(
            [
                _property("overlay", f"{overlay.label}.{overlay.revision}"),
                *(_property("without", name) for name in whole.left_out(release)),
                *(_property("requires", str(each)) for each in overlay.requires),
            ]
        )
    wheel.pedigree = Pedigree(
        ancestors=[original], patches=[_resolves(patch) for patch, _ in applied.steps]
    )
    patches = [
        _patch(position, patch, changes)
        for position, (patch, changes) in enumerate(applied.steps, 1)
    ]
    identity = f"{wheel.purl} {upstream.sha256} {applied.digest}"
    bom = Bom(
        components=patches, serial_number=uuid.uuid5(uuid.NAMESPACE_URL, identity)
    )
    bom.metadata.component = wheel
    bom.metadata.timestamp = None  # type: ignore[assignment]
    bom.register_dependency(wheel, patches)
    return JsonV1Dot6(bom).output_as_string(indent=2).encode() + b"\n"


def _vllm(version: str, **qualifiers: str) -> Component:
    purl = PackageURL("pypi", name="vllm", version=version, qualifiers=qualifiers)
    return Component(
        name="vllm",
        version=version,
        purl=purl,
        bom_ref=str(purl),
        licenses=[DisjunctiveLicense(id="Apache-2.0")],
    )


def _patch(position: int, patch: Patch, changes: Changes) -> Component:
    component = _file(patch.title, patch.render())
    component.description = patch.subject
    component.properties.add(_property("position", str(position)))
    for state in patch.field("Upstream-Status"):
        component.properties.add(_property("upstream-status", state))
    component.external_references.update(
        ExternalReference(type=ExternalReferenceType.ISSUE_TRACKER, url=url)
        for url in _reports(patch)
    )
    component.components.update(
        _file(path, file.data) for path in patch.adds if (file := changes[path])
    )
    return component


def _resolves(patch: Patch) -> PedigreePatch:
    """The patch's entry in the pedigree, which scanners read. It can hold no hash."""
    fixes = patch.subject.startswith("[Bugfix]")
    issue = IssueType(
        type=IssueClassification.DEFECT if fixes else IssueClassification.ENHANCEMENT,
        id=patch.title,
        name=patch.subject,
        references=_reports(patch),
    )
    kind = (
        PatchClassification.BACKPORT
        if patch.is_backport
        else PatchClassification.UNOFFICIAL
    )
    return PedigreePatch(type=kind, resolves=[issue])


def _reports(patch: Patch) -> list[XsUri]:
    """The `Bug:` lines that are links. An overlay's may name a ticket instead."""
    return [
        XsUri(bug) for bug in patch.field("Bug") if re.fullmatch(r"https?://\S+", bug)
    ]


def _file(name: str, data: bytes) -> Component:
    sha256 = hashlib.sha256(data).hexdigest()
    return Component(
        name=name,
        type=ComponentType.FILE,
        bom_ref=name,
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=sha256)],
    )


def _property(name: str, value: str) -> Property:
    return Property(name=f"vllm-patches:{name}", value=value)
