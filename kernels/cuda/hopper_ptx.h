// The instructions that only compute capability 9.0 has, one thin wrapper each. Include platform.h, not this.
#pragma once

namespace flashgrad::detail::cuda {

/// Whether the target is sm_90a. A kernel that uses these wrappers leaves its body out for any other.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool hopper_target = true;
#define FG_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool hopper_target = false;
#define FG_HOPPER_ASM(...) __trap()
#endif

// ---- Barriers ----

FG_DEVICE void barrier_init(Barrier& barrier, int arrivals) {
  FG_HOPPER_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}
FG_DEVICE void barrier_arrive(Barrier& barrier) {
  FG_HOPPER_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
/// One arrival; the phase also stays open until `bytes` have been copied.
FG_DEVICE void barrier_expect(Barrier& barrier, int bytes) {
  FG_HOPPER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                : "memory");
}
/// Returns once the latest phase with the parity of `phase` is over. On a new barrier, an odd phase returns at once.
FG_DEVICE void barrier_wait(Barrier& barrier, uint32_t phase) {
  FG_HOPPER_ASM("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
                    shared_address(&barrier)),
                "r"(phase & 1U)
                : "memory");
}

/// Barriers 1 to 15, for some of a block's warps. `threads` counts those that wait and those that only arrive.
FG_DEVICE void sync_named(int id, int threads) { FG_HOPPER_ASM("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
FG_DEVICE void arrive_named(int id, int threads) {
  FG_HOPPER_ASM("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Goes between ordinary accesses to shared memory and the barrier after which wgmma or TMA uses it: after
/// stores that they will read, and after loads of what they will overwrite.
FG_DEVICE void fence_async_proxy() { FG_HOPPER_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warpgroup lowers or raises the number of registers that each of its threads has.
template <int Count>
FG_DEVICE void release_registers() {
  FG_HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
FG_DEVICE void claim_registers() {
  FG_HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// ---- TMA, the tensor memory accelerator. One thread starts a copy. ----

/// One box. Elements outside the tensor load as zeros, and their bytes still count.
FG_DEVICE void tensor_load(void* to, const TensorMap& map, int column, int row, int head, int batch, Barrier& done) {
  FG_HOPPER_ASM(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5}], [%6];" ::
          "r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&done))
      : "memory");
}
/// Brings one box into the L2 cache. It is only a hint, so nothing waits for it.
FG_DEVICE void tensor_prefetch(const TensorMap& map, int column, int row, int head, int batch) {
  FG_HOPPER_ASM("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&map), "r"(column), "r"(row),
                "r"(head), "r"(batch));
}
/// Elements outside the tensor are not stored.
FG_DEVICE void tensor_store(const void* from, const TensorMap& map, int column, int row, int head, int batch) {
  FG_HOPPER_ASM(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0];" ::"r"(shared_address(from)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch)
      : "memory");
}
FG_DEVICE void bulk_load(void* to, const void* from, int bytes, Barrier& done) {
  FG_HOPPER_ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                    shared_address(to)),
                "l"(from), "r"(bytes), "r"(shared_address(&done))
                : "memory");
}
FG_DEVICE void bulk_commit() { FG_HOPPER_ASM("cp.async.bulk.commit_group;" ::: "memory"); }
/// Returns once all but the latest `Pending` of this thread's committed stores have read their shared memory.
template <int Pending = 0>
FG_DEVICE void bulk_wait_read() {
  FG_HOPPER_ASM("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// ---- Sums in global memory, four at a time ----

/// Adds each element atomically, and waits for nothing.
FG_DEVICE void add_four(Aligned<float, 4>& to, const Aligned<float, 4>& terms) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0
  for (int i = 0; i < 4; ++i) atomicAdd(&to.at[i], terms.at[i]);
#else
  FG_HOPPER_ASM("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(&to), "f"(terms.at[0]), "f"(terms.at[1]),
                "f"(terms.at[2]), "f"(terms.at[3])
                : "memory");
#endif
}

// ---- Tensor cores. A warpgroup is four warps, the first of which has an index divisible by four. ----

/// The reverse of `load_matrices`.
FG_DEVICE void store_matrices(void* row, const uint32_t (&r)[4]) {
  FG_HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)), "r"(r[0]),
                "r"(r[1]), "r"(r[2]), "r"(r[3])
                : "memory");
}

/// Goes before matmuls whose registers other instructions have touched.
FG_DEVICE void wgmma_fence() { FG_HOPPER_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
FG_DEVICE void wgmma_commit() { FG_HOPPER_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Returns once no more than `Pending` committed groups of matmuls are unfinished.
template <int Pending>
FG_DEVICE void wgmma_wait() {
  FG_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// These stop the compiler from moving a use of a register across a wgmma fence or wait.
FG_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FG_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// clang-format off
#define FG_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FG_THIRTY_TWO(i) FG_EIGHT(i), FG_EIGHT(i + 8), FG_EIGHT(i + 16), FG_EIGHT(i + 24)
#define FG_FIRST_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FG_SECOND_32 \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FG_THIRD_32 \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FG_FOURTH_32 \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define FG_WGMMA(n, add) \
  "{.reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32."

/// Starts d (64 x 2N) = a (64 x 16) b (16 x 2N), plus d if `add`. `a` and `b` are descriptors of shared memory. `Down`
/// marks an operand whose inner index runs down its tile's rows.
template <class Half, bool DownA, bool DownB, int N>
FG_DEVICE void wgmma(float (&d)[N], uint64_t a, uint64_t b, bool add) {
  static_assert(N == 32 || N == 64 || N == 128);
  if constexpr (N == 32) {
    FG_FOR_HALF(FG_HOPPER_ASM, FG_WGMMA(64, "%34"),
                " {" FG_FIRST_32 "}, %32, %33, p, 1, 1, %35, %36;}"
                : FG_THIRTY_TWO(0)
                : "l"(a), "l"(b), "r"(int{add}), "n"(int{DownA}), "n"(int{DownB}))
  } else if constexpr (N == 64) {
    FG_FOR_HALF(FG_HOPPER_ASM, FG_WGMMA(128, "%66"),
                " {" FG_FIRST_32 "," FG_SECOND_32 "}, %64, %65, p, 1, 1, %67, %68;}"
                : FG_THIRTY_TWO(0), FG_THIRTY_TWO(32)
                : "l"(a), "l"(b), "r"(int{add}), "n"(int{DownA}), "n"(int{DownB}))
  } else {
    FG_FOR_HALF(FG_HOPPER_ASM, FG_WGMMA(256, "%130"),
                " {" FG_FIRST_32 "," FG_SECOND_32 "," FG_THIRD_32 "," FG_FOURTH_32 "}, %128, %129, p, 1, 1, %131, %132;}"
                : FG_THIRTY_TWO(0), FG_THIRTY_TWO(32), FG_THIRTY_TWO(64), FG_THIRTY_TWO(96)
                : "l"(a), "l"(b), "r"(int{add}), "n"(int{DownA}), "n"(int{DownB}))
  }
}

/// The same with `a` in registers, as each warp would hold its 16 rows for `mma`.
template <class Half, bool DownB, int N>
FG_DEVICE void wgmma(float (&d)[N], const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(N == 32 || N == 64);
  if constexpr (N == 32) {
    FG_FOR_HALF(FG_HOPPER_ASM, FG_WGMMA(64, "%37"),
                " {" FG_FIRST_32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38;}"
                : FG_THIRTY_TWO(0)
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{DownB}))
  } else {
    FG_FOR_HALF(FG_HOPPER_ASM, FG_WGMMA(128, "%69"),
                " {" FG_FIRST_32 "," FG_SECOND_32 "}, {%64,%65,%66,%67}, %68, p, 1, 1, %70;}"
                : FG_THIRTY_TWO(0), FG_THIRTY_TWO(32)
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{DownB}))
  }
}
// clang-format on

}  // namespace flashgrad::detail::cuda
