"""Which kernels communicate."""

import pytest

from rankscope.core.model.kernel_names import is_communication, runs_a_collective

COLLECTIVES = [
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    "void rccl_main_kernel<1, false>(ncclDevComm*)",
    "_Z22ncclDevKernel_SendRecvP11ncclDevComm",
]
OTHER_COMMUNICATION = [
    "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
    "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)",
    "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
    "void deep_ep::intranode::dispatch<8, 768, 8192>(int4*, float*)",
    "_ZN7deep_ep12internode_ll7combineILb0ELi7168EEEvPv",
    "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
    "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 4>(AllReduceParams)",
    "void userbuffers_fp16_sum_inplace_gpu_rw<8>(int, int)",
]
COMPUTE = [
    "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
    "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(float)",
    "triton_poi_fused_all_reduce_add_3",
    "void fused_gemm<ncclDevComm>(float*)",
]


@pytest.mark.parametrize("name", COLLECTIVES + OTHER_COMMUNICATION + COMPUTE)
def test_a_kernel_is_told_by_its_name(name):
    assert is_communication(name) == (name not in COMPUTE)
    assert runs_a_collective(name) == (name in COLLECTIVES)
