//! A terse layer over LLVM's builder. It adds no `nsw`, `nuw`, `inbounds` or alignment unasked.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::basic_block::BasicBlock;
use inkwell::builder::Builder;
use inkwell::context::Context;
use inkwell::module::{Linkage, Module};
use inkwell::targets::TargetMachine;
use inkwell::types::{BasicType, BasicTypeEnum, FunctionType, IntType, PointerType};
use inkwell::values::{
    AsValueRef, BasicValue, BasicValueEnum, CallSiteValue, FunctionValue, InstructionValue, IntValue,
    MetadataValue, PointerValue,
};
use inkwell::{AddressSpace, IntPredicate};

pub type Int<'c> = IntValue<'c>;
pub type Ptr<'c> = PointerValue<'c>;
pub type Value<'c> = BasicValueEnum<'c>;
pub type Block<'c> = BasicBlock<'c>;
/// An access's alias class, or none if it may alias anything.
pub type Tag<'c> = Option<MetadataValue<'c>>;

/// The builder fails only when it is misused.
pub trait Built<T> {
    fn built(self) -> T;
}

impl<T, E: std::fmt::Debug> Built<T> for Result<T, E> {
    #[track_caller]
    fn built(self) -> T {
        self.expect("the lifter misused LLVM's builder")
    }
}

/// An integer, or a constant that takes the other operand's type.
pub trait IntOrConstant<'c>: Copy {
    fn typed(self, ty: IntType<'c>) -> Int<'c>;
}

impl<'c> IntOrConstant<'c> for Int<'c> {
    fn typed(self, _: IntType<'c>) -> Int<'c> {
        self
    }
}

impl<'c> IntOrConstant<'c> for u64 {
    fn typed(self, ty: IntType<'c>) -> Int<'c> {
        ty.const_int(self & u64::MAX >> 64u32.saturating_sub(ty.get_bit_width()), false)
    }
}

/// How a load may be treated.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// Only this thread writes the memory.
    Private,
    /// The memory does not change while the code runs.
    Invariant,
    /// Others write it at any time, so it is loaded exactly once.
    Shared,
    /// Like `Shared`, but it may be merged with another load or dropped.
    Hint,
}

/// How often a branch is taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Odds {
    Unknown,
    Rare,
    Usual,
    /// The weights of taking it and of not taking it.
    Weights(u32, u32),
}

impl Odds {
    /// From how often a profile has each outcome.
    pub fn measured(taken: usize, not_taken: usize) -> Self {
        let weight = |count: usize| (2000 * count / (taken + not_taken).max(1)).max(1) as u32;
        Self::Weights(weight(taken), weight(not_taken))
    }

    fn weights(self) -> Option<[u32; 2]> {
        match self {
            Self::Unknown => None,
            Self::Rare => Some([1, 2000]),
            Self::Usual => Some([2000, 1]),
            Self::Weights(taken, not_taken) => Some([taken, not_taken]),
        }
    }

    /// Those of the opposite condition.
    pub fn inverse(self) -> Self {
        self.weights().map_or(self, |[taken, not_taken]| Self::Weights(not_taken, taken))
    }
}

pub struct Ir<'c> {
    pub context: &'c Context,
    pub module: Module<'c>,
    pub builder: Builder<'c>,
}

macro_rules! binary {
    ($($name:ident => $build:ident$(($extra:expr))?,)*) => {$(
        pub fn $name(&self, left: Int<'c>, right: impl IntOrConstant<'c>) -> Int<'c> {
            self.builder.$build(left, right.typed(left.get_type()), $($extra,)? "").built()
        }
    )*};
}

impl<'c> Ir<'c> {
    pub fn new(context: &'c Context, machine: &TargetMachine) -> Self {
        let module = context.create_module("uxdp");
        module.set_triple(&machine.get_triple());
        module.set_data_layout(&machine.get_target_data().get_data_layout());
        Self { context, module, builder: context.create_builder() }
    }

    pub fn int_type(&self, bits: u32) -> IntType<'c> {
        self.context.custom_width_int_type(bits.try_into().built()).built()
    }

    pub fn ptr_type(&self) -> PointerType<'c> {
        self.context.ptr_type(AddressSpace::default())
    }

    /// A 64-bit constant.
    pub fn word(&self, value: u64) -> Int<'c> {
        value.typed(self.int_type(64))
    }

    /// A helper's return value for an error.
    pub fn errno(&self, errno: uxdp_maps::Errno) -> Int<'c> {
        self.word(-i64::from(errno.raw_os_error()) as u64)
    }

    pub fn null(&self) -> Ptr<'c> {
        self.ptr_type().const_null()
    }

    binary! {
        add => build_int_add,
        sub => build_int_sub,
        mul => build_int_mul,
        and => build_and,
        or => build_or,
        xor => build_xor,
        shl => build_left_shift,
        shr => build_right_shift(false),
        sar => build_right_shift(true),
    }

    pub fn not(&self, value: Int<'c>) -> Int<'c> {
        self.builder.build_not(value, "").built()
    }

    pub fn compare(&self, left: Int<'c>, predicate: IntPredicate, right: impl IntOrConstant<'c>) -> Int<'c> {
        self.builder.build_int_compare(predicate, left, right.typed(left.get_type()), "").built()
    }

    pub fn is_zero(&self, value: Int<'c>) -> Int<'c> {
        self.compare(value, IntPredicate::EQ, 0)
    }

    pub fn is_null(&self, pointer: Ptr<'c>) -> Int<'c> {
        self.builder.build_is_null(pointer, "").built()
    }

    pub fn select(&self, condition: Int<'c>, then: Int<'c>, otherwise: impl IntOrConstant<'c>) -> Int<'c> {
        self.builder
            .build_select(condition, then, otherwise.typed(then.get_type()), "")
            .built()
            .into_int_value()
    }

    /// Truncates or zero-extends.
    pub fn resize(&self, value: Int<'c>, bits: u32) -> Int<'c> {
        self.builder.build_int_cast_sign_flag(value, self.int_type(bits), false, "").built()
    }

    /// The low `from` bits, sign-extended to `bits`.
    pub fn sign_extend(&self, value: Int<'c>, from: u32, bits: u32) -> Int<'c> {
        self.builder.build_int_cast_sign_flag(self.resize(value, from), self.int_type(bits), true, "").built()
    }

    /// The low 32 bits of a register, as a 64-bit number.
    pub fn low_half(&self, value: impl BasicValue<'c>) -> Int<'c> {
        self.and(self.int(value), u64::from(u32::MAX))
    }

    pub fn int(&self, value: impl BasicValue<'c>) -> Int<'c> {
        match value.as_basic_value_enum() {
            Value::PointerValue(pointer) => {
                self.builder.build_ptr_to_int(pointer, self.int_type(64), "").built()
            }
            other => other.into_int_value(),
        }
    }

    pub fn ptr(&self, value: impl BasicValue<'c>) -> Ptr<'c> {
        match value.as_basic_value_enum() {
            Value::IntValue(int) => self.builder.build_int_to_ptr(int, self.ptr_type(), "").built(),
            other => other.into_pointer_value(),
        }
    }

    /// `pointer + bytes`, wherever that is.
    pub fn offset(&self, pointer: Ptr<'c>, bytes: impl IntOrConstant<'c>) -> Ptr<'c> {
        // SAFETY: a byte offset suits any pointer.
        unsafe { self.builder.build_gep(self.int_type(8), pointer, &[bytes.typed(self.int_type(64))], "") }
            .built()
    }

    /// `pointer + bytes`, known to stay inside its object, and so not to be null.
    pub fn inside(&self, pointer: Ptr<'c>, bytes: impl IntOrConstant<'c>) -> Ptr<'c> {
        // SAFETY: a byte offset suits any pointer.
        unsafe {
            self.builder.build_in_bounds_gep(self.int_type(8), pointer, &[bytes.typed(self.int_type(64))], "")
        }
        .built()
    }

    pub fn field(&self, pointer: Ptr<'c>, offset: usize) -> Ptr<'c> {
        self.inside(pointer, offset as u64)
    }

    pub fn annotate(&self, instruction: InstructionValue<'c>, kind: &str, node: Tag<'c>) {
        if let Some(node) = node {
            instruction.set_metadata(node, self.context.get_kind_id(kind)).built();
        }
    }

    pub fn annotate_last(&self, kind: &str, node: Tag<'c>) {
        if let Some(last) = self.current_block().get_last_instruction() {
            self.annotate(last, kind, node);
        }
    }

    /// Keeps the compiler from moving or merging accesses across this point. It costs no instruction.
    pub fn fence(&self) {
        self.builder.build_fence(inkwell::AtomicOrdering::AcquireRelease, true, "").built();
    }

    pub fn load_as(&self, ty: impl BasicType<'c>, from: Ptr<'c>, how: Load, tag: Tag<'c>) -> Value<'c> {
        let value = self.builder.build_load(ty, from, "").built();
        let load = value.as_instruction_value().expect("a load is an instruction");
        load.set_alignment(1).built();
        load.set_volatile(how == Load::Shared).built();
        self.annotate(load, "tbaa", tag);
        self.annotate(
            load,
            "invariant.load",
            (how == Load::Invariant).then(|| self.context.metadata_node(&[])),
        );
        if how != Load::Hint {
            return value;
        }
        // SAFETY: the builder and the value are live, and `freeze` makes a value of the same type.
        unsafe {
            Value::new(inkwell::llvm_sys::core::LLVMBuildFreeze(
                self.builder.as_mut_ptr(),
                value.as_value_ref(),
                c"".as_ptr(),
            ))
        }
    }

    pub fn load(&self, bits: u32, from: Ptr<'c>, how: Load, tag: Tag<'c>) -> Int<'c> {
        self.load_as(self.int_type(bits), from, how, tag).into_int_value()
    }

    pub fn load_ptr(&self, from: Ptr<'c>, how: Load, tag: Tag<'c>) -> Ptr<'c> {
        self.load_as(self.ptr_type(), from, how, tag).into_pointer_value()
    }

    pub fn store(&self, to: Ptr<'c>, value: impl BasicValue<'c>, tag: Tag<'c>) -> InstructionValue<'c> {
        let store = self.builder.build_store(to, value).built();
        store.set_alignment(1).built();
        self.annotate(store, "tbaa", tag);
        store
    }

    /// `memmove`.
    pub fn copy(&self, to: Ptr<'c>, from: Ptr<'c>, len: impl IntOrConstant<'c>) {
        self.builder.build_memmove(to, 1, from, 1, len.typed(self.int_type(64))).built();
    }

    pub fn fill(&self, to: Ptr<'c>, byte: u8, len: impl IntOrConstant<'c>) {
        self.builder
            .build_memset(to, 1, u64::from(byte).typed(self.int_type(8)), len.typed(self.int_type(64)))
            .built();
    }

    pub fn zero(&self, to: Ptr<'c>, len: impl IntOrConstant<'c>) {
        self.fill(to, 0, len);
    }

    fn current_block(&self) -> Block<'c> {
        self.builder.get_insert_block().expect("the builder is in a block")
    }

    fn current_function(&self) -> FunctionValue<'c> {
        self.current_block().get_parent().expect("a block is in a function")
    }

    /// A local variable of the present function.
    pub fn variable(&self, ty: impl BasicType<'c>) -> Ptr<'c> {
        let (builder, entry) = (
            self.context.create_builder(),
            self.current_function().get_first_basic_block().expect("a function has an entry"),
        );
        entry
            .get_first_instruction()
            .map_or_else(|| builder.position_at_end(entry), |first| builder.position_before(&first));
        builder.build_alloca(ty, "").built()
    }

    /// Local memory, aligned to 8 bytes.
    pub fn buffer(&self, bytes: usize) -> Ptr<'c> {
        self.variable(self.int_type(64).array_type(bytes.div_ceil(8) as u32))
    }

    pub fn block(&self, name: &str) -> Block<'c> {
        self.context.append_basic_block(self.current_function(), name)
    }

    pub fn enter(&self, block: Block<'c>) {
        self.builder.position_at_end(block);
    }

    /// Has `build` add instructions to the start of a block that already has some.
    pub fn at_start_of<T>(&self, block: Block<'c>, build: impl FnOnce() -> T) -> T {
        let (here, location) = (self.current_block(), self.builder.get_current_debug_location());
        if let Some(first) = block.get_first_instruction() {
            self.builder.position_before(&first);
        }
        let built = build();
        self.enter(here);
        if let Some(location) = location {
            self.builder.set_current_debug_location(location);
        }
        built
    }

    /// Moves an instruction, with its debug location.
    pub fn move_before(&self, instruction: InstructionValue<'c>, next: InstructionValue<'c>) {
        // A builder that has no location of its own leaves the instruction's.
        let builder = self.context.create_builder();
        builder.position_before(&next);
        builder.unset_current_debug_location();
        instruction.remove_from_basic_block();
        builder.insert_instruction(&instruction, None);
    }

    /// A new block, which `build` fills and ends. The builder then returns to where it was.
    pub fn aside(&self, build: impl FnOnce()) -> Block<'c> {
        let (here, block) = (self.current_block(), self.block(""));
        self.enter(block);
        build();
        self.enter(here);
        block
    }

    pub fn switch(&self, value: Int<'c>, cases: &[(u64, Block<'c>)], otherwise: Block<'c>) {
        let cases: Vec<_> =
            cases.iter().map(|(case, block)| (case.typed(value.get_type()), *block)).collect();
        self.builder.build_switch(value, otherwise, &cases).built();
    }

    pub fn unreachable(&self) {
        self.builder.build_unreachable().built();
    }

    pub fn jump(&self, to: Block<'c>) {
        self.builder.build_unconditional_branch(to).built();
    }

    pub fn branch(&self, condition: Int<'c>, then: Block<'c>, otherwise: Block<'c>, odds: Odds) {
        let branch = self.builder.build_conditional_branch(condition, then, otherwise).built();
        let node = |weights: [u32; 2]| {
            let [taken, not_taken] =
                weights.map(|weight| self.int_type(32).const_int(weight.into(), false).into());
            self.context.metadata_node(&[
                self.context.metadata_string("branch_weights").into(),
                taken,
                not_taken,
            ])
        };
        self.annotate(branch, "prof", odds.weights().map(node));
    }

    /// Goes to `target` if `condition` holds, and otherwise carries on in a new block.
    pub fn leave_if(&self, condition: Int<'c>, target: Block<'c>, odds: Odds) {
        let rest = self.block("");
        self.branch(condition, target, rest, odds);
        self.enter(rest);
    }

    /// Runs `body` if `condition` holds.
    pub fn when(&self, condition: Int<'c>, odds: Odds, body: impl FnOnce()) {
        let (then, after) = (self.block(""), self.block(""));
        self.branch(condition, then, after, odds);
        self.enter(then);
        body();
        self.jump(after);
        self.enter(after);
    }

    /// Runs `body` for each number below `count`.
    pub fn repeat(&self, count: Int<'c>, body: impl FnOnce(Int<'c>)) {
        let (counter, head, after) =
            (self.variable(self.int_type(64)), self.block("next"), self.block("done"));
        self.store(counter, self.word(0), None);
        self.branch(self.is_zero(count), after, head, Odds::Rare);
        self.enter(head);
        let index = self.load(64, counter, Load::Private, None);
        body(index);
        let next = self.add(index, 1);
        self.store(counter, next, None);
        self.branch(self.compare(next, IntPredicate::EQ, count), after, head, Odds::Unknown);
        self.enter(after);
    }

    pub fn ret(&self, value: Option<Int<'c>>) {
        self.builder.build_return(value.as_ref().map(|value| value as &dyn BasicValue<'c>)).built();
    }

    pub fn attribute(&self, function: FunctionValue<'c>, at: AttributeLoc, name: &str, value: u64) {
        function.add_attribute(
            at,
            self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), value),
        );
    }

    pub fn signature(
        &self,
        returns: Option<BasicTypeEnum<'c>>,
        args: impl IntoIterator<Item = BasicTypeEnum<'c>>,
    ) -> FunctionType<'c> {
        let args: Vec<_> = args.into_iter().map(Into::into).collect();
        returns.map_or_else(
            || self.context.void_type().fn_type(&args, false),
            |returns| returns.fn_type(&args, false),
        )
    }

    /// The function `name`, declared if it is new.
    pub fn declare(&self, name: &str, ty: FunctionType<'c>) -> FunctionValue<'c> {
        self.module.get_function(name).unwrap_or_else(|| {
            let function = self.module.add_function(name, ty, Some(Linkage::External));
            self.attribute(function, AttributeLoc::Function, "nounwind", 0);
            self.attribute(function, AttributeLoc::Function, "nonlazybind", 0);
            function
        })
    }

    /// Starts a function's body, and returns its parameters.
    pub fn define(&self, function: FunctionValue<'c>, linkage: Linkage) -> Vec<Value<'c>> {
        function.set_linkage(linkage);
        self.enter(self.context.append_basic_block(function, "entry"));
        function.get_params()
    }

    /// Calls a function by name, which returns an integer of `bits` bits, or nothing for zero.
    pub fn call(&self, name: &str, bits: u32, args: &[Value<'c>]) -> CallSiteValue<'c> {
        let function = self.declare(
            name,
            self.signature((bits != 0).then(|| self.int_type(bits).into()), args.iter().map(Value::get_type)),
        );
        let args: Vec<_> = args.iter().map(|arg| (*arg).into()).collect();
        self.builder.build_call(function, &args, "").built()
    }

    /// An intrinsic that is overloaded on its first operand, and returns that type.
    pub fn intrinsic(&self, name: &str, args: &[Int<'c>]) -> Int<'c> {
        let (bits, args) =
            (args[0].get_type().get_bit_width(), args.iter().map(|arg| (*arg).into()).collect::<Vec<_>>());
        result(self.call(&format!("llvm.{name}.i{bits}"), bits, &args))
    }

    /// `ctlz` or `cttz`, defined for zero.
    pub fn count_zeros(&self, name: &str, value: Int<'c>) -> Int<'c> {
        self.intrinsic(name, &[value, self.int_type(1).const_zero()])
    }

    pub fn prefetch(&self, address: Ptr<'c>) {
        let [read, keep, data] = [0, 3, 1].map(|value| self.int_type(32).const_int(value, false).into());
        self.call("llvm.prefetch.p0", 0, &[address.into(), read, keep, data]);
    }

    /// A value that several paths produce. `body` returns the last path's.
    pub fn merge<T: BasicValue<'c>>(&self, body: impl FnOnce(&mut Merge<'_, 'c>) -> T) -> Value<'c> {
        let mut merge = Merge { ir: self, block: self.block(""), incoming: Vec::new() };
        let last = body(&mut merge);
        merge.give(last);
        self.enter(merge.block);
        let phi = self.builder.build_phi(merge.incoming[0].0.get_type(), "").built();
        merge.incoming.iter().for_each(|(value, from)| phi.add_incoming(&[(value, *from)]));
        phi.as_basic_value()
    }
}

/// What a call returned.
pub fn result(call: CallSiteValue<'_>) -> Int<'_> {
    call.try_as_basic_value().unwrap_basic().into_int_value()
}

pub struct Merge<'a, 'c> {
    ir: &'a Ir<'c>,
    block: Block<'c>,
    incoming: Vec<(Value<'c>, Block<'c>)>,
}

impl<'c> Merge<'_, 'c> {
    /// Ends the present path with `value`.
    pub fn give(&mut self, value: impl BasicValue<'c>) {
        self.incoming.push((value.as_basic_value_enum(), self.ir.current_block()));
        self.ir.jump(self.block);
    }

    /// Ends with `value` if `condition` holds, and otherwise carries on.
    pub fn give_if(&mut self, condition: Int<'c>, value: impl BasicValue<'c>, odds: Odds) {
        self.incoming.push((value.as_basic_value_enum(), self.ir.current_block()));
        self.ir.leave_if(condition, self.block, odds);
    }
}
