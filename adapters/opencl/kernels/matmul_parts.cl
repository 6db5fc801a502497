// Adds up the parts of a product whose depth was split, in their order. A block is one element here.

__kernel void matmul_parts(MATMUL_ARGUMENTS) {
    for (long number = get_global_id(0); number < product.blocks; number += get_global_size(0)) {
        Real sum = 0;
        for (long part = 0; part < product.parts; part++) {
            sum += ((__global const Real *)scratch)[part * product.blocks + number];
        }
        const Block block = find_block(&product, number);
        finish(&product, c, output, &block, 0, 0, 1, sum);
    }
}
