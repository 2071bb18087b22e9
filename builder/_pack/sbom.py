"""A bundle's libraries as a CycloneDX list. It holds no time, so that packs are reproducible."""

import json
import uuid
from typing import Any
from urllib.parse import quote

from runtime._formats.family import Family
from runtime._formats.index import UNKNOWN, Library
from runtime._formats.libraries import NOT_RECORDED, libraries_of
from runtime._formats.schema import to_json
from runtime._formats.store import Store, content_hash, file_name

SBOM = "sbom.cdx.json"


def _component(library: Library) -> dict[str, Any]:
    component: dict[str, Any] = {
        "type": "application" if library.role == "compiler" else "library",
        # A name and a version are not enough: two builds may have seen different notices.
        "bom-ref": f"{library.name}-{content_hash(to_json(library))[:12]}",
        "name": library.name,
    }
    if library.version != UNKNOWN:
        component["version"] = library.version
        component["purl"] = f"pkg:pypi/{quote(library.name, '')}@{quote(library.version, '')}"
    if library.spdx:
        component["licenses"] = [{"expression": library.licence}]
    elif library.licence != UNKNOWN:
        component["licenses"] = [{"license": {"name": library.licence}}]
    if library.notice:
        notice = file_name("notices", library.notice)
        component["properties"] = [{"name": "cubinet:notice", "value": notice}]
    return component


def encode_sbom(store: Store, name: str, version: str | None = None) -> bytes:
    libraries, unrecorded = libraries_of(Family(store, kernel) for kernel in store.manifest.kernels)
    components = [_component(each) for each in libraries if each.role == "library"]
    tools = [_component(each) for each in libraries if each.role == "compiler"]
    facts = {"cubinet:digest": store.digest}
    facts |= {f"cubinet:libraries:{kernel}": NOT_RECORDED for kernel in unrecorded}
    subject = {"type": "library", "bom-ref": "bundle", "name": name}
    subject |= {"version": version} if version else {}
    document: dict[str, Any] = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, f"{store.digest} {name} {version}").urn,
        "version": 1,
        "metadata": {
            "component": subject,
            "tools": {"components": tools},
            "properties": [{"name": key, "value": value} for key, value in facts.items()],
        },
        "components": components,
    }
    if unrecorded:  # An empty list of dependencies would say that there are none.
        aggregate = "incomplete" if components else "unknown"
        document["compositions"] = [{"aggregate": aggregate, "assemblies": ["bundle"]}]
    else:
        references = [component["bom-ref"] for component in components]
        document["dependencies"] = [{"ref": "bundle", "dependsOn": references}]
    return json.dumps(document, indent=1).encode() + b"\n"
