//! The Instinct models by PCI device id, under the names that libdrm's `amdgpu.ids` and so HIP give them.

const INSTINCTS: [(u16, &str); 18] = [
    (0x738c, "MI100"),
    (0x7408, "MI250X"),
    (0x740c, "MI250X / MI250"),
    (0x740f, "MI210"),
    (0x74a0, "MI300A"),
    (0x74a1, "MI300X"),
    (0x74a2, "MI308X"),
    (0x74a5, "MI325X"),
    (0x74a8, "MI308X HF"),
    (0x74a9, "MI300X HF"),
    (0x74b5, "MI300X VF"),
    (0x74b6, "MI308X"),
    (0x74b9, "MI325X VF"),
    (0x74bd, "MI300X HF"),
    (0x75a0, "MI350X"),
    (0x75a3, "MI355X"),
    (0x75b0, "MI350X VF"),
    (0x75b3, "MI355X VF"),
];

#[derive(Clone, Copy)]
pub struct Model(pub u16);

impl Model {
    pub fn instinct(self) -> Option<&'static str> {
        INSTINCTS.iter().find(|(id, _)| *id == self.0).map(|(_, name)| *name)
    }

    /// One id of a Radeon covers several products, so those go by the id.
    pub fn name(self) -> String {
        self.instinct().map_or_else(|| format!("AMD GPU {:04X}", self.0), |name| format!("AMD Instinct {name}"))
    }

    /// What a virtual machine is given: a whole GPU, or a part of one under the same id.
    pub fn is_virtual_function(self) -> bool {
        matches!(self.0, 0x74b5 | 0x74b6 | 0x74b9 | 0x74bd | 0x75b0 | 0x75b3)
    }

    /// An MI250 shows as two GPUs, with one power sensor for both.
    pub fn shares_power_sensor(self) -> bool {
        matches!(self.0, 0x7408 | 0x740c)
    }
}
