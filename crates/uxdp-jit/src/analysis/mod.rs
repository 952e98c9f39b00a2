//! Finds what each register and spill slot may point to.
//!
//! The verifier has proved that a number is never dereferenced, so a number that merges with a
//! pointer takes nothing away from what is known of the pointer. It has not looked at dead code,
//! which may hold anything: there the analysis must merely not fail.

mod code;
mod graph;
mod state;
mod value;

pub use code::{Code, Effort, Instruction};
pub use graph::{Activation, Graph, Point};
pub use state::State;
pub use value::{Abstract, Detail, Kinds, Maps, common_shape};

#[cfg(test)]
mod tests {
    use uxdp_core::asm::{Assembler, memory};
    use uxdp_core::insn::Operand::{Imm, Reg};
    use uxdp_core::insn::{Alu, Condition, helper};
    use uxdp_core::{MapSpec, Relocated};
    use uxdp_maps::{MapDef, MapKind};

    use super::*;

    /// What is known after some code, in a program with two hash maps.
    fn after(write: impl FnOnce(&mut Assembler)) -> State {
        let (mut code, def) = (Assembler::default(), MapDef::new(MapKind::Hash, 4, 8, 1));
        write(&mut code);
        let end = code.label();
        let pc = code.jump(end).place(end).position();
        code.exit();
        let program = Relocated {
            insns: code.finish(),
            maps: vec![MapSpec::new("map", def); 2],
            ..Relocated::default()
        };
        Graph::build(&Code::new(&program, Effort::Quick), 0, State::of_program()).blocks
            [&Point { activation: 0, pc }]
            .clone()
    }

    #[test]
    fn the_contexts_fields_are_packet_pointers_and_numbers() {
        let state = after(|code| {
            _ = code
                .load(2, memory(1, 0, 4))
                .alu(Alu::Add, 2, Imm(14))
                .load(3, memory(1, 4, 4))
                .load(4, memory(1, 12, 4))
        });
        assert_eq!(
            [2, 3, 4].map(|reg| state.reg(reg).pointees()),
            [Kinds::PACKET, Kinds::PACKET, Kinds::NONE]
        );
        assert_eq!(state.reg(3).detail, Detail::PacketEnd);
    }

    #[test]
    fn a_spilled_pointer_comes_back_as_it_was() {
        let state = after(|code| {
            _ = code.address(2, 10, -24).store(memory(10, -8, 8), Reg(2)).set(2, 0).load(3, memory(10, -8, 8))
        });
        assert_eq!(state.reg(3).detail, Detail::Stack { depth: 0, offset: -24 });
    }

    #[test]
    fn a_lookup_in_either_of_two_maps_gives_a_value_of_either() {
        let state = after(|code| {
            let chosen = code.label();
            code.load(0, memory(1, 12, 4))
                .map(1, 0)
                .branch(0, Condition::Equal, Imm(1), chosen)
                .map(1, 1)
                .place(chosen);
            code.address(2, 10, -4).helper(helper::LOOKUP);
        });
        assert_eq!((state.reg(0).pointees(), state.reg(0).maps.named), (Kinds::VALUE, 0b11));
    }

    #[test]
    fn a_counter_in_a_loop_is_no_constant() {
        let state = after(|code| {
            let again = code.label();
            code.set(2, 0).set(3, 7).place(again).alu(Alu::Add, 2, Imm(1)).branch(
                2,
                Condition::NotEqual,
                Imm(9),
                again,
            );
        });
        assert_eq!([2, 3].map(|reg| state.reg(reg).constant()), [None, Some(7)]);
    }
}
