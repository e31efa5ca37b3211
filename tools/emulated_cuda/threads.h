// What a kernel's library and the scheduler of its threads share.
struct Dimension { unsigned x; };
struct Slot { unsigned words[8]; };

extern "C" {
extern Dimension threadIdx, blockIdx, gridDim;

void __syncthreads();
// Waits for the whole warp, and returns what each lane gave. That is valid until the warp's next exchange.
const Slot* exchange(const void* own, unsigned long nbytes);

float widen_half(unsigned short bits);
unsigned short half_of_double(double value);
}
