// Times one layer in oneDNN for `cargo xtask bench --vs onednn`, and prints the median seconds and what ran.
//
//   driver DTYPE LAYOUT SECONDS TRANSPOSED GROUPS BATCH CHANNELS FILTERS {INPUT OUTPUT TAPS STRIDE DILATION PAD}...
//
// The layer has a bias and a ReLU, like those of `conv-bench --suite`. docs/benchmarks.md lists what oneDNN is granted.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <dnnl.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#if DNNL_VERSION_MAJOR != 3
#error "this is not oneDNN 3"
#endif
#if DNNL_CPU_THREADING_RUNTIME != DNNL_RUNTIME_OMP
#error "this oneDNN is not built with OpenMP, so OMP_NUM_THREADS would not set its threads"
#endif

namespace {

using dnnl::memory;
using Type = memory::data_type;
using Clock = std::chrono::steady_clock;

struct Layer {
    Type activations, coefficients;
    bool transposed, grouped;
    memory::dims input, output, weights, strides, gaps, leading, trailing;
};

Layer parse(const std::string &dtype, const memory::dims &sizes) {
    const std::unordered_map<std::string, Type> types{
        {"f32", Type::f32}, {"f16", Type::f16}, {"bf16", Type::bf16}, {"int8", Type::u8}};
    const auto groups = sizes.at(1), batch = sizes.at(2), channels = sizes.at(3), filters = sizes.at(4);
    Layer layer;
    layer.activations = types.at(dtype);
    layer.coefficients = dtype == "int8" ? Type::s8 : layer.activations;
    layer.transposed = sizes[0] != 0;
    layer.grouped = groups > 1;
    layer.input = {batch, channels};
    layer.output = {batch, filters};
    layer.weights = {filters / groups, channels / groups};
    if (layer.grouped) layer.weights.insert(layer.weights.begin(), groups);
    for (size_t at = 5; at + 6 <= sizes.size(); at += 6) {
        const auto input = sizes[at], output = sizes[at + 1], taps = sizes[at + 2];
        const auto stride = sizes[at + 3], dilation = sizes[at + 4], pad = sizes[at + 5];
        const auto windows = layer.transposed ? input : output, covered = layer.transposed ? output : input;
        const auto trailing = (windows - 1) * stride + (taps - 1) * dilation + 1 - covered - pad;
        layer.input.push_back(input);
        layer.output.push_back(output);
        layer.weights.push_back(taps);
        layer.strides.push_back(stride);
        layer.gaps.push_back(dilation - 1);
        layer.leading.push_back(pad);
        // A negative pad would keep oneDNN from some of its fast kernels. Transposed, it is the output padding.
        layer.trailing.push_back(layer.transposed || trailing > 0 ? trailing : 0);
    }
    return layer;
}

enum class Order { channels_first, channels_last, preferred };

memory::desc describe(const memory::dims &shape, Type type, Order order) {
    if (order == Order::preferred) return {shape, type, memory::format_tag::any};
    memory::dims strides(shape.size());
    memory::dim step = 1;
    const auto place = [&](size_t axis) { strides[axis] = step, step *= shape[axis]; };
    if (order == Order::channels_last) place(1);
    for (size_t axis = shape.size(); axis-- > 0;)
        if (axis != 1 || order != Order::channels_last) place(axis);
    return {shape, type, strides};
}

// One way to run the layer, planned and with all its memory.
class Candidate {
public:
    // With `converts`, each run starts and ends with channels first.
    Candidate(const dnnl::engine &engine, const Layer &layer, Order order, bool converts)
        : engine(engine), stream(engine) {
        const memory::dims per_filter{layer.output[1]};
        dnnl::post_ops epilogue;
        epilogue.append_eltwise(dnnl::algorithm::eltwise_relu, 0.f, 0.f);
        dnnl::primitive_attr attributes;
        attributes.set_post_ops(epilogue);
        attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
        const auto vector = describe(per_filter, Type::f32, Order::channels_first);
        if (layer.coefficients == Type::s8) {
            attributes.set_scales_mask(DNNL_ARG_WEIGHTS, layer.grouped ? 0b11 : 0b1);
            operands[DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS] = random(vector, 1e-4f, 2e-4f);
        }

        const auto input = describe(layer.input, layer.activations, order);
        const auto output = describe(layer.output, layer.activations, order);
        const auto weights = describe(layer.weights, layer.coefficients, Order::preferred);
        const auto inference = dnnl::prop_kind::forward_inference;
        dnnl::primitive_desc plan;
        if (layer.transposed)
            plan = dnnl::deconvolution_forward::primitive_desc(
                engine, inference, dnnl::algorithm::deconvolution_direct, input, weights, vector, output,
                layer.strides, layer.gaps, layer.leading, layer.trailing, attributes);
        else
            plan = dnnl::convolution_forward::primitive_desc(
                engine, inference, dnnl::algorithm::convolution_auto, input, weights, vector, output,
                layer.strides, layer.gaps, layer.leading, layer.trailing, attributes);

        operands[DNNL_ARG_SRC] = random(plan.src_desc());
        operands[DNNL_ARG_WEIGHTS] = random(plan.weights_desc());
        operands[DNNL_ARG_BIAS] = random(vector);
        operands[DNNL_ARG_DST] = memory(plan.dst_desc(), engine);
        operands[DNNL_ARG_SCRATCHPAD] = memory(plan.scratchpad_desc(), engine);
        steps.push_back({dnnl::primitive(plan), operands});
        name = plan.impl_info_str();
        name += order == Order::preferred ? " own layout" : order == Order::channels_last ? " nhwc" : " nchw";
        if (!converts) return;

        const auto users_input = describe(layer.input, layer.activations, Order::channels_first);
        const auto users_output = describe(layer.output, layer.activations, Order::channels_first);
        if (users_input != plan.src_desc())
            steps.insert(steps.begin(), reorder(random(users_input), operands[DNNL_ARG_SRC]));
        if (users_output != plan.dst_desc())
            steps.push_back(reorder(operands[DNNL_ARG_DST], memory(users_output, engine)));
        if (steps.size() > 1) name += " with reorders";
    }

    // After a warm-up, of at least three runs, as in conv-bench.
    double median_seconds(double duration) {
        run();
        std::vector<double> times;
        for (const auto start = Clock::now(); times.size() < 3 || since(start) < duration;) {
            const auto call = Clock::now();
            run();
            times.push_back(since(call));
        }
        std::sort(times.begin(), times.end());
        return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
    }

    bool is_reference() const { return name.find("ref") != std::string::npos; }

    std::string name;

private:
    using Operands = std::unordered_map<int, memory>;
    using Step = std::pair<dnnl::primitive, Operands>;

    static double since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

    static Step reorder(const memory &from, const memory &to) {
        return {dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}};
    }

    void run() {
        for (const auto &[primitive, arguments] : steps) primitive.execute(stream, arguments);
        stream.wait();
    }

    memory random(const memory::desc &wanted) {
        if (wanted.get_data_type() == Type::u8) return random(wanted, 0.f, 255.f);
        return wanted.get_data_type() == Type::s8 ? random(wanted, -128.f, 127.f) : random(wanted, -.5f, .5f);
    }

    // Drawn as plain floats and reordered, so that any type, blocking and padding comes out right.
    memory random(const memory::desc &wanted, float low, float high) {
        memory floats(describe(wanted.get_dims(), Type::f32, Order::channels_first), engine), result(wanted, engine);
        std::uniform_real_distribution<float> uniform(low, high);
        const auto count = floats.get_desc().get_size() / sizeof(float);
        std::generate_n(static_cast<float *>(floats.get_data_handle()), count, [&] { return uniform(generator); });
        dnnl::reorder(floats, result).execute(stream, floats, result);
        stream.wait();
        return result;
    }

    dnnl::engine engine;
    dnnl::stream stream;
    std::minstd_rand generator;
    Operands operands;
    std::vector<Step> steps;
};

void time_fastest(const Layer &layer, bool channels_first, double duration) {
    const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
    std::vector<Order> orders{Order::channels_last, Order::preferred};
    if (channels_first) orders.push_back(Order::channels_first);

    double best = 0;
    std::string name;
    // The reference code takes minutes, so it runs only where nothing else can.
    for (const bool takes_reference : {false, true}) {
        for (const Order order : orders) {
            if (takes_reference && !name.empty()) break;
            try {
                Candidate candidate(engine, layer, order, channels_first);
                if (candidate.is_reference() && !takes_reference) continue;
                const double seconds = candidate.median_seconds(duration);
                if (name.empty() || seconds < best) best = seconds, name = candidate.name;
            } catch (const dnnl::error &error) {
                if (error.status != dnnl_unimplemented) throw;
            }
        }
    }
    if (name.empty()) throw std::runtime_error("it has no implementation of this layer and type on this CPU");
    const auto *version = dnnl::version();
    std::printf("%.9g %d.%d.%d %s\n", best, version->major, version->minor, version->patch, name.c_str());
}

}  // namespace

int main(int count, char **arguments) try {
    const std::vector<std::string> words(arguments + 1, arguments + count);
    memory::dims sizes;
    for (size_t at = 3; at < words.size(); ++at) sizes.push_back(std::stoll(words[at]));
    time_fastest(parse(words.at(0), sizes), words.at(1) == "nchw", std::stod(words.at(2)));
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
