// Runs one kernel under qemu-user, for simulators.py. Standard input is a file that starts with 8-byte words:
// the kernel's address, its four arguments, then (address, size, offset) for each segment, and a zero.

        .macro map flags                // x0, x1 and x5 are the address, size and offset
        mov     x2, 7                   // read, write and execute
        mov     x3, \flags
        mov     x4, 0
        mov     x8, 222                 // mmap
        svc     0
        tbnz    x0, 63, exit
        .endm

        .globl  _start
_start: mov     x0, 0
        mov     x1, 1 << 20
        mov     x5, 0
        map     0x01                    // shared
        mov     x19, x0
        add     x20, x0, 40
next:   ldr     x0, [x20]
        cbz     x0, call
        ldp     x1, x5, [x20, 8]
        map     0x11                    // shared and fixed
        add     x20, x20, 24
        b       next
call:   ldr     x4, [x19]
        ldp     x0, x1, [x19, 8]
        ldp     x2, x3, [x19, 24]
        blr     x4
        mov     x0, 0
exit:   mov     x8, 93
        svc     0
