"""Shows what predictions take as given: the models' sizes, the source of their times, and assumed hardware."""

from collections.abc import Iterator, Sequence

from realplan.planner.cost.calls.rollouts import runs_out_of_rounds
from realplan.planner.cost.hardware.presets import preset_basis
from realplan.planner.report.blocks import Row, Table
from realplan.planner.report.layers import describe_layers
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.profiles import describe_lengths, describe_logged
from realplan.planner.report.terminal import listed, short_bytes, short_count
from realplan.planner.report.turns import assumed_turns
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.devices import preset_called
from realplan.planner.spec.placement import runtime_obstacle
from realplan.planner.spec.stages import kinds_of

_ENGINE_NAMES = {"megatron": "Megatron", "fsdp": "FSDP", "vllm": "vLLM", "sglang": "SGLang"}


def model_table(views: Sequence[PlanView]) -> Table:
    """List the models of these plans. A column that would only repeat another, or hold zeros, is left out."""
    colours = {
        (role, str(view.job.models.model(role)), size): view.colours[role]
        for view in views
        for role, size in view.prediction.models.items()
    }
    sizes = [size for _, _, size in colours]
    columns = {"model": [f"{role}: {name}" for role, name, _ in colours]}
    columns["parameters"] = [short_count(size.parameters) for size in sizes]
    if any(size.active_parameters < size.parameters for size in sizes):
        columns["active"] = [short_count(size.active_parameters) for size in sizes]
    columns["trained"] = [short_count(size.trained_parameters) for size in sizes]
    columns["KV cache\nper token"] = [short_bytes(size.kv_bytes_per_token) for size in sizes]
    if any(size.state_bytes_per_sequence for size in sizes):
        columns["fixed cache\nper sequence"] = [short_bytes(size.state_bytes_per_sequence) for size in sizes]
    return Table(list(columns), list(map(Row, zip(*columns.values(), strict=True), colours.values())))


def layer_kinds(view: PlanView) -> str:
    """Count the layers of each model that has more than one kind."""
    models = {str(view.job.models.model(role)): shape for role, shape in view.job.shapes.items()}
    mixed = {name: shape for name, shape in models.items() if len(kinds_of(shape)) > 1}
    return " ".join(f"{name} has {describe_layers(shape)}." for name, shape in mixed.items())


def other_engines(view: PlanView) -> str:
    """Say what prices the models that the native runtime cannot run."""
    job = view.job
    calls = [call for call in job.dataflow.calls if not job.shapes[call.model].runnable]
    if job.framework or not calls:
        return ""
    uses: dict[str, list[str]] = {}
    remarks = ["'realplan search --for FRAMEWORK' adds that framework's overheads and its memory for logits."]
    for call in calls:
        engine = view.placements[call.name].layout.engine
        if call.verb == "generate" and engine == "megatron":
            remarks.insert(0, f"{call.name} is priced as if our runtime could; give it engine: vllm or sglang.")
        else:
            uses.setdefault(_ENGINE_NAMES[engine], []).append(call.name)
    names = listed(list(dict.fromkeys(str(job.models.model(call.model)) for call in calls)))
    engines = "; ".join(f"{engine} for {listed(used)}" for engine, used in uses.items())
    priced = f"'realplan run' cannot execute {names}, so it is priced with engines that can: {engines}."
    return " ".join([priced, *remarks])


def hosted_engine(view: PlanView) -> str:
    """Say which call a serving engine runs inside the workers, and where its times come from."""
    costs, job, call = view.costs, view.job, view.job.dataflow.generator
    if not call or job.framework or not job.is_runnable:
        return ""
    layout = (placement := view.placements[call.name]).layout
    if layout.engine == "vllm" and (obstacle := runtime_obstacle(job, call.name, placement)):
        return f"{call.name} is only priced, since in 'realplan run' {obstacle}."
    if not costs.engines[layout.engine].is_hosted:
        return ""
    source = "a preset that is fitted to public timings on GPUs; 'realplan profile' times it where it is installed"
    if timed := costs.timed_steps(call.model, layout.engine, layout.tp):
        source = f"the profile's steps of version {timed[0].version} at tp {timed[0].tp}"
    return f"{call.name} is priced for {_ENGINE_NAMES[layout.engine]} inside the workers, from {source}."


def precision_of(view: PlanView) -> str:
    """Say which calls have FP8 weights, and what becomes of a checkpoint with fewer than 16 bits."""
    job, sentences = view.job, []
    engines = {call: view.placements[call.name].layout.engine for call in job.dataflow.calls}
    in_fp8 = [call for call, engine in engines.items() if view.costs.fp8_weights(call.model, engine)]
    for call in in_fp8:
        cause = "training.rollout_dtype" if call.model == "actor" and job.training.rollout_dtype else "its checkpoint"
        sentences.append(f"{call.name} is priced with FP8 weights in {_ENGINE_NAMES[engines[call]]} ({cause}).")
    if in_fp8:
        sentences.append("The KV cache, and all other calls, have 16 bits.")
    if in_fp8 and not job.framework:
        sentences.append("'realplan run' has no FP8; 'realplan search --for FRAMEWORK' plans for one that has.")
    served = {str(job.models.model(call.model)) for call in in_fp8}
    stored = {str(model): model.quantization for model in map(job.models.model, job.shapes)}
    if widened := [name for name, quantization in stored.items() if quantization and name not in served]:
        sentences.append(f"The quantized weights of {listed(widened)} are priced in {job.dtype}.")
    return " ".join(sentences)


def price_source(view: PlanView) -> str:
    """Say where the times come from, and what a run or a log has corrected."""
    prediction, cluster, profile = view.prediction, view.job.cluster, view.costs.profile
    source = f"the {cluster.device_name} {'preset' if preset_basis(cluster) == 'calibrated' else 'datasheet'}"
    if prediction.basis == "profiled" and not view.costs.logged:
        source = "the profile"
    network = f" (network: {prediction.network_basis})" if cluster.devices > 1 else ""
    sentences = [f"Priced from {source}{network}."]
    if logged := view.costs.logged:
        halved = "" if profile and logged == profile.logged else " with another model, and so by half"
        sentences.append(f"Corrected by a log of {logged.framework}{halved}: {describe_logged(logged)}.")
    if profile and profile.observed:
        whose, parts = "the log's" if logged else "the run's", view.job.lengths.parts
        if view.job.lengths == profile.observed.lengths:
            whose += ", of the groups that it kept" if profile.observed.kept_share and not logged else ""
            sentences.append(f"Lengths are {whose}: {describe_lengths(view.job.lengths)}.")
        elif seen := [part for part, it in profile.observed.lengths.parts.items() if it == parts[part]]:
            sentences.append(f"Only the {seen[0]}s' lengths are {whose}, whose job stated other lengths than this one.")
        else:
            sentences.append(f"Lengths are this job's, and not {whose}, whose job stated other ones.")
    return " ".join(sentences)


def assumed_shares(view: PlanView) -> str:
    """Name the acceptance, the kept share and the turns that the prediction rests on, and say where each comes from."""
    figures, profile, sentences = view.prediction.rollouts, view.costs.profile, []
    if figures.acceptance is not None:
        accepted = f"{figures.acceptance:.0%} of drafted tokens are accepted"
        if view.costs.acceptance is None:
            sentences.append("Drafts are priced as if none were accepted; set speculation.acceptance.")
        elif profile and profile.acceptance is not None:
            sentences.append(f"Measured: {accepted}{', whatever the job says' if view.job.speculation else ''}.")
        else:
            sentences.append(f"Assumed: {accepted} (speculation.acceptance).")
    elif view.costs.acceptance is not None and view.job.dataflow.generator and not view.search:
        advice = "" if view.job.framework else " A search drafts where that pays."
        sentences.append(f"This plan drafts no tokens, whatever their acceptance.{advice}")
    if figures.kept_share is not None:
        kept = f"{figures.kept_share:.0%} of the groups are kept"
        seen = profile.observed.kept_share if profile and profile.observed else None
        is_measured = seen and seen.measured == figures.kept_share
        sentences.append(
            f"Measured: {kept}." if is_measured else f"Assumed: {kept} (algorithm.dynamic_sampling.kept_share)."
        )
    if runs_out_of_rounds(view.job):
        sentences.append(
            "A run would then stop in its first step for want of groups; raise algorithm.dynamic_sampling.max_rounds."
        )
    return " ".join(filter(None, [*sentences, assumed_turns(view)]))


def assumed_hardware(view: PlanView) -> str:
    """Name what neither the job states nor a profile measured, where machines with this device differ in it."""
    cluster = view.job.cluster
    is_own = not isinstance(cluster.device, str)
    varies = is_own or cluster.is_pcie_card
    sentences = _assumed_links(view) if varies else []
    sentences += _assumed_racks(cluster)
    if is_own and (preset := preset_called(cluster.device_name)):
        sentences.append(f"The job's own figures are used, and not the preset (cluster.device: {preset}).")
    return " ".join(sentences)


def _assumed_racks(cluster: Cluster) -> Iterator[str]:
    sheet = cluster.datasheet
    if sheet.rack_nodes == 1:
        return
    if cluster.devices_per_node > sheet.node_devices:
        yield (
            f"A {cluster.device_name} node has {sheet.node_devices} GPUs, and not {cluster.devices_per_node} "
            "(cluster.devices_per_node)."
        )
    if cluster.nodes > 1 and not cluster.nvlink_domain_nodes:
        joined = f"{'all' if cluster.domain_devices == cluster.devices else 'each'} {cluster.domain_devices} GPUs"
        yield f"Assumed: NVLink joins {joined} (cluster.nvlink_domain_nodes)."


def _assumed_links(view: PlanView) -> list[str]:
    cluster, sheet, profile = view.job.cluster, view.job.cluster.datasheet, view.costs.profile
    timed = {(table.operation, table.span) for table in (profile.links if profile else ()) if table.points}
    links = []
    if not (cluster.intra_node_gbyte_s or ("send", "intra_node") in timed):
        links.append(f"{sheet.intra_node_gbyte_s:g} GB/s inside a node (cluster.intra_node_gbyte_s)")
    if cluster.nodes > 1 and not (cluster.inter_node_gbyte_s or ("send", "inter_node") in timed):
        links.append(f"{sheet.inter_node_gbyte_s:g} GB/s between nodes (cluster.inter_node_gbyte_s)")
    if ("host_copy", "intra_node") not in timed:
        links.append(f"{sheet.host_gbyte_s:g} GB/s to its host")
    sentences = [f"Links assumed for each {cluster.device_name}: {listed(links)}."] if links else []
    if not (cluster.host_memory_gib or (profile and profile.host_memory_gib)):
        sentences.append(f"Host memory assumed: {sheet.host_memory_gib:,.0f} GiB a node (cluster.host_memory_gib).")
    return sentences
