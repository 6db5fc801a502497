// Operators defined at run time: schemas, the order of routes, declining, and arguments of other versions.

#include "../support/check.h"

static char calls[16], last_log[256];
static int log_lines, releases;

typedef struct script {
    char letter;
    opdock_status status;
} script;

static opdock_status scripted(void *user, const opdock_call *call, const void *args) {
    (void)args;
    script *step = user;
    strncat(calls, &step->letter, 1);
    return step->status == OPDOCK_OK ? OPDOCK_OK : call->host->fail(step->status, "as scripted");
}

static void add_scripted(const char *op, const char *kind, script *step, uint64_t arguments) {
    opdock_kernel_desc desc = kernel(op, kind, scripted, arguments);
    desc.user = step;
    OK(opdock_kernel_register(&desc));
}

static int ran(const char *expected) {
    int same = strcmp(calls, expected) == 0;
    calls[0] = 0;
    return same;
}

static void keep_line(void *user, int32_t level, const char *message) {
    (void)user;
    CHECK(level == OPDOCK_LOG_WARNING);
    log_lines++;
    snprintf(last_log, sizeof last_log, "%s", message);
}

static void count_release(void *user) { ++*(int *)user; }

static void order_of_routes(void) {
    static script native = {'n', OPDOCK_OK}, composite = {'c', OPDOCK_OK}, host = {'h', OPDOCK_OK};
    opdock_logger logger = {sizeof logger, &releases, count_release, keep_line, 0};
    OK(opdock_logger_set(&logger));
    opdock_context sim = context_on("sim");
    const opdock_op *op = define("test::step(i64 number)");
    CHECK(route_of(op, &sim).route == OPDOCK_ROUTE_NONE);
    FAILS(opdock_dispatch(op, &sim, ARGS(0)), OPDOCK_UNSUPPORTED, "sim has no kernel for it, and there is no cpu");

    add_scripted("test::step", "cpu", &host, 1);
    CHECK(route_of(op, &sim).route == OPDOCK_ROUTE_FALLBACK);
    add_scripted("test::step", NULL, &composite, 1);
    CHECK(route_of(op, &sim).route == OPDOCK_ROUTE_COMPOSITE);
    add_scripted("test::step", "sim", &native, 1);
    CHECK(route_of(op, &sim).route == OPDOCK_ROUTE_NATIVE);

    CHECK(opdock_dispatch(op, &sim, ARGS(0)) == OPDOCK_OK && ran("n"));
    native.status = OPDOCK_DEVICE_ERROR;
    FAILS(opdock_dispatch(op, &sim, ARGS(0)), OPDOCK_DEVICE_ERROR, "test::step: as scripted");
    CHECK(ran("n"));
    native.status = OPDOCK_UNSUPPORTED;
    CHECK(opdock_dispatch(op, &sim, ARGS(0)) == OPDOCK_OK && ran("nc") && log_lines == 0);
    composite.status = OPDOCK_UNSUPPORTED;
    CHECK(opdock_dispatch(op, &sim, ARGS(0)) == OPDOCK_OK && ran("nch"));
    CHECK(opdock_dispatch(op, &sim, ARGS(0)) == OPDOCK_OK && ran("nch") && log_lines == 1);
    CHECK(strcmp(last_log, "test::step falls back to the host: the kernel of sim declined: as scripted") == 0);
    opdock_route_info route = route_of(op, &sim);
    CHECK(route.declined_calls == 3 && route.composite_calls == 1 && route.fallback_calls == 2);
    CHECK(strcmp(route.reason, "the device has a kernel, which declined: as scripted") == 0);

    native.status = OPDOCK_OK;
    OK(opdock_debug_set(OPDOCK_DEBUG_FORCE_FALLBACK, "test::*"));
    CHECK(opdock_dispatch(op, &sim, ARGS(0)) == OPDOCK_OK && ran("ch"));
    OK(opdock_debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, "*"));
    FAILS(opdock_dispatch(op, &sim, ARGS(0)), OPDOCK_UNSUPPORTED, "fallback to the host is forbidden");
    CHECK(ran("c"));
    OK(opdock_debug_set(OPDOCK_DEBUG_FORCE_FALLBACK, "*, -test::st?p"));
    CHECK(opdock_dispatch(op, &sim, ARGS(0)) == OPDOCK_OK && ran("n"));
    OK(opdock_debug_set(OPDOCK_DEBUG_FORCE_FALLBACK, ""));
    OK(opdock_debug_set(OPDOCK_DEBUG_FORBID_FALLBACK, ""));
    OK(opdock_logger_set(NULL));
    CHECK(releases == 1);
}

static opdock_status expects_three_slots(void *user, const opdock_call *call, const void *args) {
    (void)user, (void)call;
    const uint64_t *words = args;
    CHECK(words[0] == 32 && words[1] == 5 && words[2] == 0 && words[3] == 0);
    return OPDOCK_OK;
}

static void other_versions(void) {
    static script old = {'o', OPDOCK_OK}, host = {'h', OPDOCK_OK};
    opdock_context sim = context_on("sim");
    const opdock_op *op = define("test::grown(i64 first; i64 later)");
    CHECK(define("test::grown( i64 first )") == op);
    add_scripted("test::grown", "cpu", &host, 2);
    add_scripted("test::grown", "sim", &old, 1);
    CHECK(opdock_dispatch(op, &sim, ARGS(5)) == OPDOCK_OK && ran("o"));
    CHECK(opdock_dispatch(op, &sim, ARGS(5, 0, 0)) == OPDOCK_OK && ran("o"));
    CHECK(opdock_dispatch(op, &sim, ARGS(5, 1)) == OPDOCK_OK && ran("h"));
    FAILS(opdock_dispatch(op, &sim, ARGS(5, 0, 1)), OPDOCK_UNSUPPORTED, "past the 2 that are defined");

    opdock_kernel_desc newer = kernel("test::grown", "sim", expects_three_slots, 3);
    newer.user = &releases, newer.release = count_release;
    FAILS(opdock_kernel_register(&newer), OPDOCK_ALREADY_EXISTS, "OPDOCK_KERNEL_REPLACE");
    newer.flags = 0x100;
    REFUSED(opdock_kernel_register(&newer), "unknown flags 0x100");
    CHECK(releases == 3);
    opdock_kernel_desc misplaced = kernel("test::grown", "sim", expects_three_slots, 3);
    misplaced.flags = OPDOCK_KERNEL_SINGLE_STEPS;
    REFUSED(opdock_kernel_register(&misplaced), "are for map and map_reduce");
    misplaced.flags = 0, misplaced.opcodes = OPDOCK_OPCODES_BASIC;
    REFUSED(opdock_kernel_register(&misplaced), "are for map and map_reduce");
    misplaced.op = "map", misplaced.opcodes |= OPDOCK_OPCODE_BIT(63);
    REFUSED(opdock_kernel_register(&misplaced), "unknown bits 0x8000000000000000");
    newer.flags = OPDOCK_KERNEL_REPLACE;
    CHECK(opdock_kernel_register(&newer) == OPDOCK_OK && releases == 3);
    CHECK(opdock_dispatch(op, &sim, ARGS(5)) == OPDOCK_OK && ran(""));
    newer.args_size = 8;
    REFUSED(opdock_kernel_register(&newer), "the operator's arguments take 16 bytes");
}

static void never_released(void *user) { CHECK(!user); }

static const opdock_op *define_validated(const char *schema, script *validator) {
    const opdock_op_desc desc = {sizeof desc, validator, never_released, schema, scripted};
    const opdock_op *op = NULL;
    OK(opdock_op_define(&desc, &op));
    return op;
}

// An old adapter loads first, and a newer framework defines the same operator afterwards.
static void definitions_in_any_order(void) {
    static script old = {'o', OPDOCK_OK}, host = {'h', OPDOCK_OK}, first = {'1', OPDOCK_OK}, second = {'2', OPDOCK_OK};
    const opdock_context sim = context_on("sim"), cpu = context_on("cpu");
    const opdock_op *shorter = define("test::shared(i64 first)"), *found = NULL;
    add_scripted("test::shared", "sim", &old, 1);
    CHECK(define_validated("test::shared(i64 first)", &first) == shorter);
    const opdock_op *longer = define_validated("test::shared(i64 first; i64 later)", &second);
    CHECK(define_validated("test::shared(i64 first)", &first) == longer && longer != shorter);
    CHECK(opdock_op_find("test::shared", &found) == OPDOCK_OK && found == longer);
    add_scripted("test::shared", "cpu", &host, 2);
    CHECK(opdock_dispatch(longer, &sim, ARGS(5, 0)) == OPDOCK_OK && ran("21o"));
    CHECK(opdock_dispatch(longer, &cpu, ARGS(5, 1)) == OPDOCK_OK && ran("21h"));
    CHECK(opdock_dispatch(shorter, &cpu, ARGS(5)) == OPDOCK_OK && ran("21h"));
    first.status = OPDOCK_INVALID_ARGUMENT;
    REFUSED(opdock_dispatch(longer, &sim, ARGS(5, 1)), "test::shared: as scripted");
    CHECK(ran("21"));
    const opdock_op_desc other = {.struct_size = sizeof other, .schema = "test::shared(i64 first; f64 later)"};
    FAILS(opdock_op_define(&other, NULL), OPDOCK_ALREADY_EXISTS, "conflicts with");
}

static void a_group_keeps_the_kernels_of_an_operator_that_grows(void) {
    static script native = {'n', OPDOCK_OK};
    const opdock_context cpu = context_on("cpu");
    opdock_group *group = NULL;
    define("test::together(group group)");
    add_scripted("test::together", "cpu", &native, 1);
    OK(opdock_group_create(NULL, &group));
    const opdock_op *longer = define("test::together(group group; i64 later)");
    CHECK(opdock_dispatch(longer, &cpu, ARGS(SLOT(group), 0)) == OPDOCK_OK && ran("n"));
    OK(opdock_group_destroy(group));
}

static opdock_status takes_a_step(void *step, const opdock_call *call, const void *args) {
    strcat(calls, "c");
    return call->host->dispatch(step, call->context, args);
}

// The composite may have updated something by then, so the host must not run the call again.
static void a_refused_step_is_no_decline(void) {
    static script host = {'h', OPDOCK_OK};
    const opdock_context sim = context_on("sim");
    const opdock_op *op = define("test::whole(i64 number)");
    opdock_kernel_desc composite = kernel("test::whole", NULL, takes_a_step, 1);
    composite.user = (void *)define("test::missing(i64 number)");
    OK(opdock_kernel_register(&composite));
    add_scripted("test::whole", "cpu", &host, 1);
    FAILS(opdock_dispatch(op, &sim, ARGS(0)), OPDOCK_STEP_REFUSED, "test::whole: test::missing: sim has no kernel");
    CHECK(ran("c"));
}

static void bad_schemas(void) {
    const char *cases[][2] = {
        {"test::f", "expected NAME(ARGUMENTS)"},
        {"plain()", "kept for built-in operators"},
        {"test::(i64 x)", "expected a name"},
        {"test::f(int x)", "expected a type among"},
        {"test::f(i64 x,)", "expected a type among"},
        {"test::f(i64)", "expected an argument name"},
        {"test::f(i64 x, f64 x)", "two arguments are named 'x'"},
        {"test::f(out i64 x)", "only a tensor can be out"},
        {"test::f(i64? x)", "a number cannot be absent"},
        {"test::f(out tensor y aliases x)", "which is no tensor argument"},
        {"test::f(i64 x; tensor y)", "so it must be optional"},
        {"test::f(i64 x; new tensor? y)", "so it cannot be new"},
    };
    opdock_op_desc desc = {.struct_size = sizeof desc};
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        desc.schema = cases[index][0];
        REFUSED(opdock_op_define(&desc, NULL), cases[index][1]);
    }
    desc.schema = "test::step(f64 number)";
    FAILS(opdock_op_define(&desc, NULL), OPDOCK_ALREADY_EXISTS, "conflicts with \"test::step(i64 number)\"");
}

int main(void) {
    order_of_routes();
    other_versions();
    definitions_in_any_order();
    a_group_keeps_the_kernels_of_an_operator_that_grows();
    a_refused_step_is_no_decline();
    bad_schemas();
    return 0;
}
