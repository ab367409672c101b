//! What the name of a function of PyTorch tells about it.

/// A question that a record need not repeat.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Question {
    /// The answer follows from the kind of the module's arguments.
    AboutKind,
    AboutSizes,
}

pub fn question(name: &str) -> Option<Question> {
    match name {
        "shape" | "size" | "numel" | "nelement" | "__len__" | "stride" | "nbytes" | "dim_order"
        | "is_contiguous" | "is_same_size" => Some(Question::AboutSizes),
        "dim" | "ndim" | "ndimension" | "dtype" | "device" | "layout" | "type" | "element_size"
        | "itemsize" | "result_type" | "requires_grad" | "grad_fn" | "grad" | "get_device"
        | "__hash__" | "_set_grad_enabled" => Some(Question::AboutKind),
        "is_nonzero" | "is_set_to" => None,
        _ => name.starts_with("is_").then_some(Question::AboutKind),
    }
}

/// The name without the underscore of a form in place.
pub fn without_underscore(name: &str) -> &str {
    if name.ends_with("__") {
        return name;
    }
    name.strip_suffix('_').unwrap_or(name)
}

/// Whether a function gives its operand itself, whatever its size, if it has nothing to do.
pub fn may_be_idle(name: &str) -> bool {
    let conversions = ["to", "type", "float", "double", "half", "bfloat16", "cpu"];
    conversions.contains(&name) || name.contains("dropout")
}

/// Whether a function gives a view where the strides allow it, and else a copy.
pub fn copies_only_if_needed(name: &str) -> bool {
    matches!(
        name,
        "contiguous" | "reshape" | "reshape_as" | "flatten" | "ravel"
    )
}

/// Whether a function takes sizes from a tensor of integers, though none of its operators says so.
pub fn reads_sizes(name: &str) -> bool {
    matches!(
        name,
        "tensor_split" | "_pack_padded_sequence" | "_pad_packed_sequence"
    )
}

/// Whether a method lets other code write to its tensor.
pub fn lends_memory(name: &str) -> bool {
    matches!(name, "numpy" | "__array__" | "data_ptr")
}

/// Whether the report tells of a call that stays in PyTorch.
pub fn is_heavy(name: &str) -> bool {
    let kinds = ["conv", "linear", "norm", "pool", "interpolate"];
    kinds.iter().any(|kind| name.contains(kind))
}

/// Whether a function of this Python module means what its name does in PyTorch.
pub fn is_pytorchs(home: &str) -> bool {
    matches!(
        home,
        "torch" | "torch._tensor" | "torch.functional" | "torch._C._nn" | "torch.nn.functional"
    )
}

/// What the report calls a module. The model itself has no name.
pub fn shown(module: &str) -> &str {
    if module.is_empty() { "forward" } else { module }
}
