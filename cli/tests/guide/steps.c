// Stands for a function of your library.
static void acme_add_f32(const float *a, const float *b, float *sum, int64_t count) {
    for (int64_t index = 0; index < count; index++) sum[index] = a[index] + b[index];
}

// NULL unless the tensor is one run of f32.
static float *dense_f32(const opdock_list *tensors, int64_t slot) {
    const opdock_tensor *tensor = ((const opdock_tensor *const *)tensors->items)[slot];
    if (tensor->ndim != 1 || tensor->strides[0] != 1 || !opdock_dtype_equal(tensor->dtype, OPDOCK_F32)) return NULL;
    return (float *)((char *)tensor->data + tensor->byte_offset);
}

static opdock_status map_step(void *user, const opdock_call *call, const void *slots) {
    const opdock_map_args *args = slots;
    // The step follows the loads. For a plain copy, it is the store.
    const opdock_instruction *step = &args->program->instructions[args->program->inputs];
    if (step->opcode == OPDOCK_OPCODE_ADD) {
        float *a = dense_f32(args->inputs, 0), *b = dense_f32(args->inputs, 1), *sum = dense_f32(args->outputs, 0);
        if (a && b && sum) {
            acme_add_f32(a, b, sum, tensor_at(args->outputs, 0)->shape[0]);
            return OPDOCK_OK;
        }
    }
    return reference_map(user, call, slots);  // Until your library does the rest.
}

