"""What `amortize` needs of a model."""

from ...model import BoundModel, ModelStructure
from ...model.forward import refuse_unreadable_arguments, refuse_wrong_laws


def choose_latents(structure: ModelStructure, wanted: list[str]) -> list[str]:
    """The latents to infer. A reparameterised one stands for those that it is computed from."""
    latents, computed = structure.names("latent"), structure.reparameterized()
    if unknown := [name for name in wanted if name not in latents + computed]:
        raise ValueError(
            f"sites names {unknown}, but the model's latent sites are {latents + computed}"
        )
    needed = {*wanted, *structure.ancestors(set(wanted) & set(computed))}
    return [name for name in latents if name in needed or not wanted]


def refuse_unsupported(model: BoundModel, latents: list[str]) -> None:
    structure = model.structure
    if not structure.names("observed"):
        raise ValueError(
            "the model observes nothing at these arguments; pass example data to its obs=, or "
            "name sites with observed="
        )
    if not latents:
        raise ValueError("the model has no latent site to infer")
    refuse_wrong_laws(structure, (), structure.names("fixed"))
    refuse_unreadable_arguments(model)
    for name, argument in structure.arguments.items():
        if not argument.is_used:
            raise ValueError(
                f"the values of the argument {name} reach no site, so they would be ignored. If "
                "they are data, pass them to obs=, or name the argument like their deterministic "
                f"site (see observed=). If not, pass roles={{{name!r}: 'fixed'}}"
            )
    for name, site in structure.sites.items():
        if site.role == "latent" and site.reads_data:
            raise ValueError(
                f"the prior of {name!r} is computed from the data, so it would differ for each "
                "data set; compute that number outside the model"
            )
        if site.role == "observed" and (site.is_masked or site.is_scaled):
            raise ValueError(
                f"{name!r} is masked or scaled, which simulating the model would ignore; pass "
                "only the entries that are observed"
            )
        left_out = set(site.bounds_from) & set(structure.names("latent")) - set(latents)
        if name in latents and left_out:
            raise ValueError(
                f"the support of {name!r} depends on {sorted(left_out)}, so sites must include them"
            )
