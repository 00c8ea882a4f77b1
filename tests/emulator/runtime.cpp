// Reads launches from stdin, runs them, and writes back the buffers. card.py is the other end.
//
// Each buffer is a heap block of exactly its tensor's size, at its tensor's alignment, so the
// sanitisers see any stray or misaligned access. A thread runs until it waits at a barrier or a
// shuffle, which exposes a missing one; the launch chooses the order of threads and of blocks.
#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "cuda.h"

dim3 threadIdx, blockIdx;

// Saves the registers that a callee must keep, and goes on from another stack. swapcontext would
// make a system call each time.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
.text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = 1 << 16;

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fiber {
    char* stack;
    void* top;
    State state;
    unsigned mask;
    int distance;
    unsigned long long sent, received;
} fibers[MOST_THREADS];

void* scheduler_top;
const void* scheduler_stack;
size_t scheduler_bytes;
const Kernel* kernel;
std::vector<long long> arguments;

[[noreturn]] void fail(const char* why) {
    fprintf(stderr, "emulator: %s, in block %u\n", why, blockIdx.x);
    _Exit(1);
}

void wait(State state) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state;
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_bytes);
    switch_stack(&self.top, scheduler_top);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// A fiber lives on, and runs its thread of every block.
void live() {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_bytes);
    for (;; wait(DONE)) kernel->call(arguments.data());
}

void resume(int thread) {
    Fiber& fiber = fibers[thread];
    if (!fiber.stack) {
        fiber.stack = static_cast<char*>(malloc(STACK_BYTES));
        void** entry = reinterpret_cast<void**>(fiber.stack + STACK_BYTES) - 2;
        *entry = reinterpret_cast<void*>(live);
        fiber.top = entry - SAVED_REGISTERS;
    }
    threadIdx = {unsigned(thread), 0, 0};
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, fiber.stack, STACK_BYTES);
    switch_stack(&scheduler_top, fiber.top);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void run_block(const std::vector<int>& threads) {
    for (int thread : threads) fibers[thread].state = READY;
    for (;;) {
        bool ran = false;
        for (int thread : threads) {
            if (fibers[thread].state == READY) resume(thread), ran = true;
        }
        if (ran) continue;
        const auto all = [&](State state) {
            return std::all_of(fibers, fibers + threads.size(), [=](Fiber& f) { return f.state == state; });
        };
        if (all(DONE)) return;
        if (!all(AT_BARRIER)) fail("threads wait for others that never come");
        for (int thread : threads) fibers[thread].state = READY;
    }
}

std::vector<int> ordered(long long count, long long order) {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order == 1) std::reverse(numbers.begin(), numbers.end());
    if (order > 1) std::shuffle(numbers.begin(), numbers.end(), std::mt19937(order));
    return numbers;
}

long long read_number() {
    long long number;
    if (fread(&number, sizeof(number), 1, stdin) != 1) _Exit(0);
    return number;
}

struct Buffer { void* block; char* data; long long bytes; bool written; };

// A buffer may come without its first bytes, if the blocks that run do not need them.
long long read_argument(std::vector<Buffer>& buffers) {
    if (!read_number()) return read_number();
    const long long shift = read_number(), skipped = read_number(), bytes = read_number();
    Buffer buffer{nullptr, nullptr, bytes, bool(read_number())};
    if (posix_memalign(&buffer.block, 16, shift + bytes)) fail("out of memory");
    buffer.data = static_cast<char*>(memset(buffer.block, 0xFF, shift)) + shift;
    if (fread(buffer.data, 1, bytes, stdin) != size_t(bytes)) _Exit(0);
    buffers.push_back(buffer);
    return reinterpret_cast<long long>(buffer.data) - skipped;
}

}  // namespace

void __syncthreads() { wait(AT_BARRIER); }

unsigned long long exchange(unsigned mask, unsigned long long bits, int distance) {
    const int own = threadIdx.x % WARP;
    if (!(mask >> own & mask >> (own ^ distance) & 1)) fail("a shuffle reaches outside its mask");
    Fiber *warp = fibers + (threadIdx.x - own), &self = warp[own];
    self.state = AT_SHUFFLE, self.mask = mask, self.distance = distance, self.sent = bits;
    for (unsigned rest = mask; rest; rest &= rest - 1) {
        const Fiber& other = warp[__builtin_ctz(rest)];
        if (other.state != AT_SHUFFLE || other.mask != mask) return wait(AT_SHUFFLE), self.received;
    }
    for (unsigned rest = mask; rest; rest &= rest - 1) {
        const int lane = __builtin_ctz(rest);
        warp[lane].received = warp[lane ^ warp[lane].distance].sent;
        warp[lane].state = READY;
    }
    return wait(READY), self.received;
}

int main() {
    for (const Kernel* each = kernels; each->name; ++each) printf("%s %s\n", each->name, each->signature);
    for (puts(""); !fflush(stdout);) {
        kernel = kernels + read_number();
        const long long first = read_number(), x = read_number(), y = read_number(), z = read_number();
        const long long block_threads = read_number(), order = read_number();
        std::vector<Buffer> buffers;
        arguments.resize(read_number());
        for (long long& argument : arguments) argument = read_argument(buffers);

        const std::vector<int> threads = ordered(block_threads, order);
        for (int block : ordered((x - first) * y * z, order)) {
            blockIdx = {unsigned(first + block / (y * z)), unsigned(block / z % y), unsigned(block % z)};
            run_block(threads);
        }
        for (const Buffer& buffer : buffers) {
            if (buffer.written) fwrite(buffer.data, 1, buffer.bytes, stdout);
            free(buffer.block);
        }
        putchar('.');
    }
}
