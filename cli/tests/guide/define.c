    opdock_op_desc rms_norm = {
        .struct_size = sizeof rms_norm,
        .schema = "acme::rms_norm(tensor x, tensor? weight, f64 eps, out tensor y aliases x)",
    };
    status = host->op_define(registrar, &rms_norm);
    if (status != OPDOCK_OK) return status;
