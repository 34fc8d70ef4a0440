"""Made-up traces, for what no recorded one has: several ranks, and faults that were not planted on a GPU."""

import pytest
from pytest import approx

from support.process import mfud
from support.traces import ALL_REDUCE, GEMM, Trace, findings, profile


def of_steps(folder, step, *flags):
    trace = Trace()
    for number in range(3):
        with trace.step(number):
            step(trace)
    return profile(trace.write(folder / "trace.json"), *flags)


def job(folder, compute, groups=None, epochs=(0, 0, 0, 0)):
    """In each step a rank computes for `compute(rank, step)` ms, and all-reduces for 5 ms once its group has come."""
    groups = groups or [range(4)]
    for group in groups:
        for rank in group:
            trace = Trace(rank, 4, epochs[rank])
            for step in range(4):
                with trace.step(step):
                    trace.kernel(GEMM, compute(rank, step))
                    wait = max(compute(peer, step) for peer in group) - compute(rank, step)
                    trace.kernel(ALL_REDUCE, wait + 5, stream=9, **{"Process Group Ranks": str(list(group))})
            trace.write(folder / f"rank{rank}.json")
    return profile(folder)


def test_the_late_rank_is_named_although_the_clocks_differ(tmp_path):
    result = job(tmp_path, lambda rank, step: 70 if rank == 2 else 50, epochs=(0, 300, 0, 40))
    assert result["late_rank"] == 2
    assert [rank["waiting_for_peers"] for rank in result["ranks"]] == approx([0.02, 0.02, 0, 0.02])
    shares = {kind: finding["share"] for kind, finding in findings(result).items()}
    assert shares == approx({"straggler": 20 / 75, "communication": 5 / 75})
    assert "Rank 2 comes late" in mfud("profile", tmp_path).stdout


def test_ranks_that_take_turns_have_no_late_one(tmp_path):
    result = job(tmp_path, lambda rank, step: 70 if rank == step else 50)
    assert result["late_rank"] is None
    assert findings(result)["straggler"]["seconds"] == approx(0.015)


def test_collectives_are_compared_within_their_groups(tmp_path):
    result = job(tmp_path, lambda rank, step: 70 if rank == 3 else 50, groups=[(0, 1), (2, 3)])
    assert [rank["waiting_for_peers"] for rank in result["ranks"]] == approx([0, 0, 0.02, 0])


def test_traces_of_different_times_are_not_compared(tmp_path):
    result = job(tmp_path, lambda rank, step: 70 if rank == 2 else 50, epochs=(0, 60_000, 120_000, 180_000))
    assert (result["late_rank"], result["ranks"][0]["waiting_for_peers"]) == (None, None)
    assert any("do not match" in note for note in result["notes"])


def test_sends_and_receives_are_no_collectives(tmp_path):
    for rank, name in enumerate(["send", "recv"]):
        trace = Trace(rank)
        trace.kernel("ncclDevKernel_SendRecv", 10 + 50 * rank, **{"Collective name": name})
        trace.write(tmp_path / f"{rank}.json")
    assert [rank["waiting_for_peers"] for rank in profile(tmp_path)["ranks"]] == [None, None]


def test_many_ranks_come_in_order_and_only_some_with_details(tmp_path):
    for rank in range(40):
        trace = Trace(rank, 40)
        with trace.step(0):
            trace.kernel(GEMM, 30 if rank == 25 else 10)
            trace.kernel(ALL_REDUCE, 1 if rank == 25 else 21)
        (tmp_path / f"node{rank % 3}").mkdir(exist_ok=True)
        trace.write(tmp_path / f"node{rank % 3}/{rank}.pt.trace.json")
    ranks = profile(tmp_path, tmp_path / "node0/0.pt.trace.json")["ranks"]
    assert [rank["rank"] for rank in ranks] == list(range(40))
    assert [rank["rank"] for rank in ranks if rank["largest"]] == [*range(8), 25]
    assert "25 (late)" in mfud("profile", tmp_path).stdout


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void dpsk::ep::internode::dispatch<false, 8>(int4*, float*)", "communication"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(long)", "communication"),
        ("void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)", "communication"),
        ("__amd_rocclr_copyBuffer", "copies"),
        ("triton_poi_fused_all_reduce_bmm_3", "memory_bound"),
        ("void vllm::reshape_and_cache_flash_kernel<float>(float*)", "memory_bound"),
        ("sm90_xmma_wgrad_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolution"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<cutlass::gemm::Shape>>(Params)", "attention"),
        ("_ZN7cutlass6KernelINS_4gemm6kernel13GemmUniversalIfEEEEvNT_6ParamsE", "matmul"),
        ("Cijk_Alik_Bljk_BBS_BH_MT32x32x256", "matmul"),
        ("void mine(ncclComm*, GemmParams)", "other"),
    ],
)
def test_a_kernel_is_classed_by_its_name(tmp_path, name, kind):
    assert of_steps(tmp_path, lambda trace: trace.kernel(name, 2))["ranks"][0]["kernels"] == {kind: approx(0.002)}


def test_overlap_is_counted_once_and_kernels_without_a_launch_count(tmp_path):
    trace = Trace()
    trace.add("kernel", GEMM, 0, 10, thread=7)
    trace.add("kernel", GEMM, 5, 10, thread=8)
    trace.add("kernel", ALL_REDUCE, 12, 8, thread=9)
    trace.add("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 18, 4, thread=10)
    trace.add("gpu_user_annotation", "forward", 0, 30, thread=7)
    trace.add("gpu_memset", "Memset (Device)", 29, 1, thread=7)
    (rank,) = profile(trace.write(tmp_path / "trace.json"), "--step-seconds", 1)["ranks"]
    parts = {"compute": 0.016, "exposed_communication": 0.005, "exposed_copies": 0.002, "idle": 0.007}
    assert (rank["traced"], rank["steps"], rank["step"]) == (approx(parts), None, None)
    (rank,) = profile(tmp_path / "trace.json", "--steps", 2, "--step-seconds", 0.012)["ranks"]
    assert rank["step"] == approx({**{part: seconds / 2 for part, seconds in parts.items()}, "idle": 0.0005})


def test_kernels_left_from_an_earlier_step_are_in_the_trace_but_not_in_its_steps(tmp_path):
    trace = Trace()
    trace.add("kernel", GEMM, 0, 10, thread=7, correlation=999)
    with trace.step(5):
        trace.now = 10
        trace.kernel(GEMM, 20)
    with trace.step(6):
        trace.now += 0.01
    (rank,) = profile(trace.write(tmp_path / "trace.json"))["ranks"]
    assert (rank["steps"], rank["traced"]["compute"], rank["traced_step"]["compute"]) == approx((1, 0.03, 0.02))


@pytest.mark.parametrize(
    ("name", "category", "kind"),
    [
        ("cudaFree", "cuda_runtime", "allocator"),
        ("hipMalloc", "cuda_runtime", "allocator"),
        ("<built-in function collect>", "python_function", "garbage_collection"),
        ("gloo:all_reduce", "user_annotation", "communication"),
        ("write_logs", "user_annotation", "between_steps"),
    ],
)
def test_idle_time_goes_to_what_the_host_was_doing(tmp_path, name, category, kind):
    def step(trace):
        trace.kernel(GEMM, 60)
        trace.host(name, 40, category)

    (finding,) = of_steps(tmp_path, step, "--step-seconds", 0.1)["findings"]
    assert (finding["kind"], finding["share"]) == (kind, approx(0.4))


def test_a_wait_for_data_after_a_wait_for_the_device_cannot_be_hidden(tmp_path):
    def step(trace):
        trace.kernel(GEMM, 200)
        trace.host("cudaStreamSynchronize", 0.01)
        trace.host("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 30, "user_annotation")

    assert findings(of_steps(tmp_path, step))["data_wait"]["seconds"] == approx(0.03, abs=1e-4)


def test_a_long_wait_for_data_is_named_although_some_of_it_may_be_hidden(tmp_path):
    def step(trace):
        trace.host("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 70, "user_annotation")
        trace.kernel("void cudnn::detail::dgrad_engine<float, 512, 6>(int)", 100)

    found = findings(of_steps(tmp_path, step))
    assert list(found) == ["precision", "data_wait"] and "up to 70 ms" in found["data_wait"]["summary"]


def test_launches_bound_a_step_only_if_the_untraced_one_is_idle_too(tmp_path):
    def step(trace):
        for _ in range(100):
            trace.kernel(GEMM, 0.1)
            trace.now += 0.1

    assert findings(of_steps(tmp_path, step, "--step-seconds", 0.016))["launch_bound"]["share"] == approx(6 / 16)
    assert of_steps(tmp_path, step, "--step-seconds", 0.0105)["findings"] == []
    assert of_steps(tmp_path, step)["findings"] == []
    too_short = of_steps(tmp_path, step, "--step-seconds", 0.005)
    assert too_short["ranks"][0]["step"] is None and "is not used" in too_short["notes"][0]


@pytest.mark.parametrize(("kernel", "peak"), [("ampere_sgemm_128x64_nn", 67e12), ("sm90_xmma_gemm_tf32f32", 495e12)])
def test_products_of_32_bits_meet_their_own_peak(tmp_path, kernel, peak):
    def step(trace):
        with trace.within("aten::mm", **{"Input Dims": [[1000, 2000], [2000, 5000]], "Input type": ["float"] * 2}):
            trace.kernel(kernel, 1)

    result = of_steps(tmp_path, step)
    (rate,) = result["ranks"][0]["rates"]
    assert (rate["flops_per_second"], rate["peak_flops_per_second"]) == (approx(20e12), approx(peak, rel=0.01))
    assert list(findings(result)) == ["precision"]


def test_a_trace_without_kernels_is_unknown_and_not_idle(tmp_path):
    result = of_steps(tmp_path, lambda trace: trace.host("cudaLaunchKernel", 5), "--step-seconds", 1)
    (rank,) = result["ranks"]
    assert (rank["steps"], rank["traced"], rank["step"], result["findings"]) == (3, None, None, [])
    text = mfud("profile", tmp_path / "trace.json").stdout
    assert "unknown" in text and "another profiler" in text and "idle" not in text
