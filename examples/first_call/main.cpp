#include <cstdio>
#include <opdock.hpp>

int main() {
    opdock::load("libopdock.so.1");
    const opdock::Device device("sim");
    const opdock::Context context(device);
    const opdock::Group group;

    const opdock::Tensor total(context, OPDOCK_F32, {1}, std::vector<float>{1});
    const opdock::Op all_reduce("all_reduce");
    all_reduce(context, group, total, total, OPDOCK_REDUCE_SUM);
    std::printf("%g ranks\n", total.read<float>()[0]);
}
